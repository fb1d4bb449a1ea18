// What one pass over values finds, element by element. The CPU and the GPU share this.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#ifdef __CUDACC__
#define COMMCHECK_ANYWHERE __host__ __device__ inline
#else
#define COMMCHECK_ANYWHERE inline
#endif

namespace commcheck::sums {

// Integers are read as unsigned words, since their sums wrap.
enum class Type { kFloat16, kBfloat16, kFloat32, kFloat64, kWord8, kWord16, kWord32, kWord64 };

COMMCHECK_ANYWHERE constexpr bool is_float(Type type) { return type <= Type::kFloat64; }

COMMCHECK_ANYWHERE constexpr uint32_t size_of(Type type) {
  if (!is_float(type)) return 1u << (static_cast<int>(type) - static_cast<int>(Type::kWord8));
  return type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2;
}

// A call's elements are numbered through all its tensors. These are those of one.
struct Span {
  uint64_t address, first, count;
};
using Spans = std::vector<Span>;

// How all ranks read a call.
struct Scheme {
  Type type;
  uint64_t count;  // of elements
  uint64_t seed;   // of the signs

  // A call's record stays small whatever its size: 8 bytes a chunk fit Python's small objects.
  static constexpr uint64_t kMostChunks = 56, kLeastChunk = 4096;
  uint64_t chunk_size() const {
    return ((count ? count - 1 : 0) / (kMostChunks * kLeastChunk) + 1) * kLeastChunk;
  }
  uint64_t chunks() const { return (count + chunk_size() - 1) / chunk_size(); }
};

constexpr uint64_t kAllFinite = ~uint64_t{0};

struct Summary {
  double sum = 0;        // of floats, each with its sign
  double squares = 0;    // NaN if a value is
  uint64_t wrapped = 0;  // the same signed sum, of integers
  uint64_t first_nonfinite = kAllFinite;
  uint32_t checksum = 0;  // changes with any one element
  uint32_t unused = 0;

  COMMCHECK_ANYWHERE void add(const Summary& other) {
    sum += other.sum;
    squares += other.squares;
    wrapped += other.wrapped;
    checksum += other.checksum;
    if (other.first_nonfinite < first_nonfinite) first_nonfinite = other.first_nonfinite;
  }
};

template <class To, class From>
COMMCHECK_ANYWHERE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// SplitMix64. A set bit negates that element of the 64 from `64 * group`.
COMMCHECK_ANYWHERE uint64_t signs_of(uint64_t seed, uint64_t group) {
  uint64_t z = seed + group * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

// The checksum adds up scrambled words, each times an odd key. Unlike a CRC, that needs no order.
constexpr uint32_t kKeyStep = 0x3C6EF372;
COMMCHECK_ANYWHERE uint32_t key_of(uint64_t index) {
  return static_cast<uint32_t>(index) * kKeyStep + 1;
}
COMMCHECK_ANYWHERE uint32_t scrambled(uint32_t word) { return word ^ word >> 15; }

// A float16 whose bits are moved into a float32 is too small by this factor.
constexpr double kHalfScale = 0x1p112;

template <Type type>
COMMCHECK_ANYWHERE double value_of(uint64_t bits) {
  const auto word = static_cast<uint32_t>(bits);
  if (type == Type::kFloat64) return bit_cast<double>(bits);
  if (type == Type::kFloat32) return bit_cast<float>(word);
  if (type == Type::kBfloat16) return bit_cast<float>(word << 16);
  const uint32_t special = (word & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
  return bit_cast<float>((word & 0x8000) << 16 | (word & 0x7FFF) << 13 | special) * kHalfScale;
}

template <Type type>
COMMCHECK_ANYWHERE void add_element(Summary& summary, uint64_t bits, uint64_t index,
                                    uint64_t signs) {
  const uint64_t negated = signs >> index % 64 & 1;
  const auto low = static_cast<uint32_t>(bits), high = static_cast<uint32_t>(bits >> 32);
  summary.checksum += scrambled(low ^ scrambled(high * 0x85EBCA6B)) * key_of(index);
  if constexpr (is_float(type)) {
    const double value = value_of<type>(bits);
    const auto wide = bit_cast<uint64_t>(value);
    summary.sum += bit_cast<double>(wide ^ negated << 63);
    summary.squares += value * value;
    if ((wide >> 52 & 0x7FF) == 0x7FF && index < summary.first_nonfinite) {
      summary.first_nonfinite = index;
    }
  } else {
    summary.wrapped += (bits ^ (0 - negated)) + negated;
  }
}

template <uint32_t size>
struct Unsigned;
template <>
struct Unsigned<1> {
  using type = uint8_t;
};
template <>
struct Unsigned<2> {
  using type = uint16_t;
};
template <>
struct Unsigned<4> {
  using type = uint32_t;
};
template <>
struct Unsigned<8> {
  using type = uint64_t;
};
template <Type type>
using Word = typename Unsigned<size_of(type)>::type;

// Calls `function` with the type as a constant.
template <int candidate = 0, class Function>
auto with_type(Type type, Function function) {
  constexpr Type known = static_cast<Type>(candidate);
  if constexpr (known != Type::kWord64) {
    if (type != known) return with_type<candidate + 1>(type, function);
  }
  return function(std::integral_constant<Type, known>());
}

}  // namespace commcheck::sums
