// The SSE4.2 and PCLMULQDQ instructions that every x86 variant uses. Internal linkage: see
// stream.h.
#pragma once

#include <immintrin.h>

#include "crc32c/fold.h"

namespace commcheck::crc32c {
namespace {

struct X86Word {
  using State = uint64_t;  // Narrowing between steps would put a move on the critical path.
  static State step(State state, uint64_t data) { return _mm_crc32_u64(state, data); }
  static uint32_t step(uint32_t state, uint32_t data) { return _mm_crc32_u32(state, data); }
  static uint32_t step(uint32_t state, uint16_t data) { return _mm_crc32_u16(state, data); }
  static uint32_t step(uint32_t state, uint8_t data) { return _mm_crc32_u8(state, data); }
};

struct Lanes128 {
  using Vector = long long __attribute__((vector_size(16)));
  static Vector factors(uint32_t low, uint32_t high) { return Vector{low, high}; }
  static Vector from_state(uint32_t state) { return _mm_cvtsi32_si128(state); }
  static Vector fold(Vector lanes, Vector factors, Vector to) {
    return _mm_clmulepi64_si128(lanes, factors, 0x00) ^ to ^
           _mm_clmulepi64_si128(lanes, factors, 0x11);
  }
};

#if defined(__VPCLMULQDQ__)
struct Lanes256 {
  using Vector = long long __attribute__((vector_size(32)));
  static Vector factors(uint32_t low, uint32_t high) { return Vector{low, high, low, high}; }
  static Vector from_state(uint32_t state) { return Vector{state}; }
  static Vector fold(Vector lanes, Vector factors, Vector to) {
    return _mm256_clmulepi64_epi128(lanes, factors, 0x00) ^ to ^
           _mm256_clmulepi64_epi128(lanes, factors, 0x11);
  }
};
#endif

}  // namespace
}  // namespace commcheck::crc32c
