// Floats of 8 and 16 bits to float32 and back, to nearest even, as torch converts them. Internal
// linkage, since each file that includes this has its own instruction set.
#pragma once

#include <cstdint>
#include <cstring>

namespace commcheck::reduce {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  using Bits = uint16_t;
  static float widen(Bits bits) { return bit_cast<float>(uint32_t{bits} << 16); }
  // A NaN is the canonical one here, so rounding cannot carry out of it.
  static Bits narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    return static_cast<Bits>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

enum class Specials {
  kIeee,
  kFinite,              // "fn": no infinity, and all ones is NaN
  kFiniteUnsignedZero,  // "fnuz": no infinity, and the negative zero is NaN
};

template <class Storage, int kMantissa, int kBias, Specials kSpecials>
struct SmallFloat {
  using Bits = Storage;
  static constexpr int kShift = 23 - kMantissa, kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr uint32_t kSign = 0x80000000 >> kSignShift, kOnes = kSign - 1;
  static constexpr uint32_t kInfinity = kOnes >> kMantissa << kMantissa;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;

  static float widen(Bits bits) {
    const uint32_t magnitude = bits & kOnes;
    // The multiplication corrects the exponent, and normalizes a subnormal.
    const float scale = bit_cast<float>(kRebias + (127u << 23));
    uint32_t wide = bit_cast<uint32_t>(bit_cast<float>(magnitude << kShift) * scale);
    const bool special = kSpecials == Specials::kIeee     ? magnitude >= kInfinity
                         : kSpecials == Specials::kFinite ? magnitude == kOnes
                                                          : bits == kSign;
    if (special) wide |= kSpecials == Specials::kIeee ? 0x7f800000 : 0x7fc00000;
    return bit_cast<float>(wide | (bits & kSign) << kSignShift);
  }

  static Bits narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
    const uint32_t sign = bits >> kSignShift & kSign;
    // In a sum with this number, the last place is that of a subnormal.
    constexpr uint32_t kAligner = kRebias + ((kShift + 1u) << 23);
    const uint32_t subnormal =
        bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(kAligner)) - kAligner;
    const uint32_t half = (1u << (kShift - 1)) - 1 + (magnitude >> kShift & 1);
    const uint32_t normal = (magnitude - kRebias + half) >> kShift;
    const uint32_t rounded = magnitude < kRebias + (1u << 23) ? subnormal : normal;
    if constexpr (kSpecials == Specials::kIeee) {
      if (magnitude > 0x7f800000) return kInfinity | 1u << (kMantissa - 1);
      return static_cast<Bits>(sign | (rounded < kInfinity ? rounded : kInfinity));
    } else if constexpr (kSpecials == Specials::kFinite) {
      return static_cast<Bits>(rounded < kOnes ? sign | rounded : kOnes);
    } else {
      return static_cast<Bits>(rounded > kOnes ? kSign : rounded == 0 ? 0 : sign | rounded);
    }
  }
};

using Float16 = SmallFloat<uint16_t, 10, 15, Specials::kIeee>;
using Float8E5M2 = SmallFloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E4M3Fn = SmallFloat<uint8_t, 3, 7, Specials::kFinite>;
using Float8E5M2Fnuz = SmallFloat<uint8_t, 2, 16, Specials::kFiniteUnsignedZero>;
using Float8E4M3Fnuz = SmallFloat<uint8_t, 3, 8, Specials::kFiniteUnsignedZero>;

}  // namespace
}  // namespace commcheck::reduce
