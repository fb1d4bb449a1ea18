// A mark as Python sees it: six integers.
#pragma once

#include <array>

#include "host/guard_ledger.h"

namespace commcheck {

using Fields = std::array<uint64_t, 6>;

inline host::CallHashes mark_of(const Fields& f) { return {f[0], f[1], f[2], f[3], f[4], f[5]}; }
inline Fields fields_of(const host::CallHashes& m) {
  return {m.key, m.required_hash, m.optional_hash, m.balance, m.label, m.previous};
}

}  // namespace commcheck
