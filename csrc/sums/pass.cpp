#include "sums/pass.h"

#include <algorithm>
#include <cmath>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace commcheck::sums {
namespace {

template <class T, int lanes>
using Vector [[gnu::vector_size(sizeof(T) * lanes)]] = T;

// Elements from `first` to `end`, the first of which is at `data`.
struct Block {
  const char* data;
  uint64_t first, end, seed;
};

template <Type type>
Summary one_by_one(Block block) {
  Summary summary;
  for (uint64_t index = block.first; index < block.end;) {
    const uint64_t signs = signs_of(block.seed, index / 64);
    for (const uint64_t stop = std::min(block.end, (index | 63) + 1); index < stop; ++index) {
      Word<type> bits;
      std::memcpy(&bits, block.data + (index - block.first) * sizeof bits, sizeof bits);
      add_element<type>(summary, bits, index, signs);
    }
  }
  return summary;
}

// Each converts the two halves of a vector, which GCC's generic conversion does piecemeal.
struct Portable {
  static constexpr int kLanes = 4;
  static void widen(const Vector<float, 4>& from, Vector<double, 2>* to) {
    to[0] = Vector<double, 2>{from[0], from[1]};
    to[1] = Vector<double, 2>{from[2], from[3]};
  }
};

#if defined(__x86_64__)
struct Avx2 {
  static constexpr int kLanes = 8;
  [[gnu::target("avx2")]] static void widen(const Vector<float, 8>& from, Vector<double, 4>* to) {
    to[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(from));
    to[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(from, 1));
  }
};

struct Avx512 {
  static constexpr int kLanes = 16;
  [[gnu::target("avx512f,avx512dq")]] static void widen(const Vector<float, 16>& from,
                                                        Vector<double, 8>* to) {
    to[0] = _mm512_maskz_cvtps_pd(0xFF, _mm512_extractf32x8_ps(from, 0));
    to[1] = _mm512_maskz_cvtps_pd(0xFF, _mm512_extractf32x8_ps(from, 1));
  }
};
#endif

// For whole groups of 64 floats of up to 32 bits. It does not say which is not finite.
template <Type type, class Isa>
Summary by_vectors(Block block) {
  constexpr int lanes = Isa::kLanes;
  using Words = Vector<uint32_t, lanes>;
  using Doubles = Vector<double, lanes / 2>;
  Words lane_bit, keys, checksums{};
  for (int lane = 0; lane < lanes; ++lane) {
    lane_bit[lane] = 1u << lane;
    keys[lane] = key_of(block.first + lane);
  }
  Doubles sums[4]{}, squares[4]{};
  for (uint64_t group = block.first / 64; group < block.end / 64; ++group) {
    const uint64_t signs = signs_of(block.seed, group);
#pragma GCC unroll 16
    for (int step = 0; step < 64 / lanes; ++step) {
      Vector<Word<type>, lanes> raw;
      std::memcpy(&raw, block.data, sizeof raw);
      block.data += sizeof raw;
      Words bits = __builtin_convertvector(raw, Words);
      checksums += (bits ^ bits >> 15) * keys;
      keys += kKeyStep * lanes;
      if constexpr (type == Type::kBfloat16) bits <<= 16;
      if constexpr (type == Type::kFloat16) {
        const auto special = reinterpret_cast<Words>((bits & 0x7C00) == 0x7C00) & 0x7F800000;
        bits = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13 | special;
      }
      bits ^= (0 - (lane_bit & static_cast<uint32_t>(signs >> step * lanes))) & 0x80000000;
      Doubles halves[2];
      Isa::widen(reinterpret_cast<Vector<float, lanes>>(bits), halves);
      for (int half = 0; half < 2; ++half) {
        sums[step % 2 * 2 + half] += halves[half];
        squares[step % 2 * 2 + half] += halves[half] * halves[half];
      }
    }
  }
  constexpr double scale = type == Type::kFloat16 ? kHalfScale : 1;
  const Doubles sum = (sums[0] + sums[1] + sums[2] + sums[3]) * scale;
  const Doubles square = (squares[0] + squares[1] + squares[2] + squares[3]) * (scale * scale);
  Summary summary;
  for (int lane = 0; lane < lanes; ++lane) summary.checksum += checksums[lane];
  for (int lane = 0; lane < lanes / 2; ++lane) {
    summary.sum += sum[lane];
    summary.squares += square[lane];
  }
  return summary;
}

#if defined(__x86_64__)
template <Type type>
[[gnu::target("avx2,fma"), gnu::flatten]] Summary by_avx2(Block block) {
  return by_vectors<type, Avx2>(block);
}

template <Type type>
[[gnu::target("avx512f,avx512dq,avx512bw,fma"), gnu::flatten]] Summary by_avx512(Block block) {
  return by_vectors<type, Avx512>(block);
}
#endif

template <Type type>
Summary of_block(Block block, [[maybe_unused]] int lanes) {
  if constexpr (type <= Type::kFloat32) {
    if (block.first % 64 == 0 && block.end % 64 == 0) {
      auto function = by_vectors<type, Portable>;
#if defined(__x86_64__)
      if (lanes > 4) function = lanes == 8 ? by_avx2<type> : by_avx512<type>;
#endif
      if (const Summary summary = function(block); std::isfinite(summary.squares)) return summary;
    }
  }
  return one_by_one<type>(block);
}

}  // namespace

int widest_lanes() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

std::vector<Summary> summarize(const Scheme& scheme, const Spans& spans, int lanes) {
  const auto function = with_type(scheme.type, [](auto type) { return &of_block<type.value>; });
  const uint64_t chunk_size = scheme.chunk_size();
  std::vector<Summary> summaries(scheme.chunks());
  for (const Span& span : spans) {
    const uint64_t end = span.first + span.count;
    // Short blocks keep the pass's own rounding small, and none spans two chunks.
    for (uint64_t at = span.first, stop; at < end; at = stop) {
      stop = std::min(end, (at | (at % 64 ? 63 : Scheme::kLeastChunk - 1)) + 1);
      if (stop - at > 64) stop -= stop % 64;
      const auto* data =
          reinterpret_cast<const char*>(span.address + (at - span.first) * size_of(scheme.type));
      summaries[at / chunk_size].add(function({data, at, stop, scheme.seed}, lanes));
    }
  }
  return summaries;
}

}  // namespace commcheck::sums
