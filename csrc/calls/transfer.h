// What _transport/transfer.py does on one host for a payload that does not fit a record.
#pragma once

#include "calls/call.h"
#include "host/stream.h"

namespace commcheck::calls {

// As Plan.chunk_size.
size_t chunk_bytes(size_t size, size_t width);
py::list as_list(const std::vector<uint32_t>& digests);

inline void require_size(std::string_view payload, size_t size) {
  if (payload.size() != size) throw std::length_error("a record has a payload of the wrong size");
}

// The round that confirms a transfer.
bool adds_up_to_zero(Call& call, uint64_t balance);

// Both follow the `post` of the round before the transfer. They await it, move and confirm.
void stream_from_root(Call& call, long root, char* data, size_t size);
// `slots` has the memory for each rank's `size` bytes, or nothing on a rank that only sends.
void stream_to_root(Call& call, long root, char* data, const std::vector<char*>& slots,
                    size_t size);

}  // namespace commcheck::calls
