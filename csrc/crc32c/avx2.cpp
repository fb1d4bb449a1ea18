#include "crc32c/x86.h"

namespace commcheck::crc32c {

constexpr Variant kAvx2 = make_variant<Folding<X86Word, Lanes128, Lanes256>>("avx2");

}  // namespace commcheck::crc32c
