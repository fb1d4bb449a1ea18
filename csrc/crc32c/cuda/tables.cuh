// The kernel's constants, computed by the compiler.
#pragma once

#include "crc32c/polynomial.h"

namespace commcheck::crc32c::cuda {

constexpr uint32_t kLanes = 32;
constexpr uint32_t kRowBytes = 16 * kLanes;  // What a warp reads with one load.

struct Tables {
  uint32_t next_row[256][4];                    // [value][n]: byte n of a word, moved one row ahead
  alignas(16) uint32_t to_row_end[4 * kLanes];  // moves each word of a row to the row's end
  uint32_t by_hex_digit[8][16][kLanes];         // [n][digit][i]: x^i, digit * 16^n bytes ahead
};

constexpr Tables make_tables() {
  Tables tables{};
  const uint32_t row = x_to_the(8 * kRowBytes);
  for (uint32_t n = 0; n < 4; ++n) {
    // Multiplication is linear, so eight products give all 256.
    for (uint32_t bit = 1; bit < 256; bit *= 2) {
      const uint32_t product = multiply(bit << 8 * n, row);
      for (uint32_t low = 0; low < bit; ++low) {
        tables.next_row[bit + low][n] = product ^ tables.next_row[low][n];
      }
    }
  }

  uint32_t to_end = kOne;
  for (uint32_t word = 4 * kLanes; word-- > 0;) {
    tables.to_row_end[word] = to_end = multiply(to_end, kPolynomial);  // x^32
  }

  uint32_t unit = x_to_the(8);
  for (auto& digits : tables.by_hex_digit) {
    uint32_t power = kOne;
    for (auto& terms : digits) {
      terms[0] = power;
      for (uint32_t i = 1; i < kLanes; ++i) terms[i] = times_x(terms[i - 1]);
      power = multiply(power, unit);
    }
    unit = power;
  }
  return tables;
}

}  // namespace commcheck::crc32c::cuda
