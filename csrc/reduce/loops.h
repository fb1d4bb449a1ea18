// The kernels, as loops that the compiler vectorises. Internal linkage: see narrow_floats.h.
#pragma once

#include <type_traits>

#include "reduce/narrow_floats.h"
#include "reduce/variant.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace commcheck::reduce {
namespace {

template <class T>
T load(const void* items, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(items) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void store(void* items, size_t index, T value) {
  std::memcpy(static_cast<char*>(items) + index * sizeof value, &value, sizeof value);
}

// Which NaN an operation gives depends on the processor and on the order of its operands.
template <class T>
T canonical(T value) {
  if constexpr (std::is_floating_point_v<T>) return value == value ? value : T(__builtin_nan(""));
  return value;
}

template <class T>
T add(T a, T b) {
  return canonical<T>(a + b);
}

template <class T>
T multiply(T a, T b) {
  return canonical<T>(1u * a * b);  // short integers would be promoted to a signed one
}

template <class T>
T least(T a, T b) {
  return canonical((b < a) | (b != b) ? b : a);
}

template <class T>
T greatest(T a, T b) {
  return canonical((b > a) | (b != b) ? b : a);
}

inline uint8_t either(uint8_t a, uint8_t b) { return (a != 0) | (b != 0); }
inline uint8_t both(uint8_t a, uint8_t b) { return (a != 0) & (b != 0); }

template <class T>
struct Complex {
  T real, imag;
};

// GCC's vectorizer fuses the plain formula despite -ffp-contract=off. The test for NaN in each
// product keeps it apart from the sum.
template <class T>
Complex<T> multiply_complex(Complex<T> a, Complex<T> b) {
  return {canonical(multiply(a.real, b.real) - multiply(a.imag, b.imag)),
          canonical(multiply(a.real, b.imag) + multiply(a.imag, b.real))};
}

template <class T, T (*kOperation)(T, T)>
void combine(void* out, const void* first, const void* second, size_t bytes) {
  const size_t count = bytes / sizeof(T);  // GCC drops the pragma if UBSan checks the condition.
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    store(out, i, kOperation(load<T>(first, i), load<T>(second, i)));
  }
}

template <class T>
void divide(void* values, size_t bytes, size_t divisor) {
  const T by = static_cast<T>(divisor);
  for (size_t i = 0; i < bytes / sizeof(T); ++i) store(values, i, load<T>(values, i) / by);
}

template <class Format>
void widen(void* __restrict out, const void* __restrict in, size_t count) {
  size_t i = 0;
#if defined(__F16C__)
  for (; std::is_same_v<Format, Float16> && i < count / 8; ++i) {
    store(out, i, _mm256_cvtph_ps(load<__m128i>(in, i)));
  }
#endif
  for (i *= 8; i < count; ++i) store(out, i, Format::widen(load<typename Format::Bits>(in, i)));
}

template <class Format>
void narrow(void* __restrict out, const void* __restrict in, size_t count) {
  size_t i = 0;
#if defined(__F16C__)
  for (; std::is_same_v<Format, Float16> && i < count / 8; ++i) {
    store(out, i, _mm256_cvtps_ph(load<__m256>(in, i), _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  for (i *= 8; i < count; ++i) store(out, i, Format::narrow(load<float>(in, i)));
}

constexpr Kernel kNone{0, nullptr};

// Integers wrap, which only the unsigned ones may do in C++.
template <class T, class Wrapping = T>
Kernel real_kernel(Op op) {
  if (op == Op::kMin) return {sizeof(T), combine<T, least<T>>};
  if (op == Op::kMax) return {sizeof(T), combine<T, greatest<T>>};
  if (op == Op::kProd) return {sizeof(T), combine<Wrapping, multiply<Wrapping>>};
  if (op == Op::kSum) return {sizeof(T), combine<Wrapping, add<Wrapping>>};
  if constexpr (std::is_floating_point_v<T>) return {sizeof(T), combine<T, add<T>>, divide<T>};
  return kNone;
}

template <class T>
Kernel complex_kernel(Op op) {
  if (op == Op::kMin || op == Op::kMax) return kNone;
  Kernel kernel = real_kernel<T>(op);
  kernel.itemsize *= 2;
  if (op == Op::kProd) kernel.combine = combine<Complex<T>, multiply_complex<T>>;
  return kernel;
}

template <class Format, Kernel (*kInFloat32)(Op) = real_kernel<float>>
Kernel narrow_kernel(Op op) {
  const Kernel wide = kInFloat32(op);
  constexpr size_t kSize = sizeof(typename Format::Bits);
  return {
      wide.itemsize / 4 * kSize, wide.combine, wide.divide, kSize, widen<Format>, narrow<Format>};
}

// As in torch and NumPy, a sum of booleans is their "or".
inline Kernel bool_kernel(Op op) {
  if (op == Op::kAvg) return kNone;
  return {1, op == Op::kSum || op == Op::kMax ? combine<uint8_t, either> : combine<uint8_t, both>};
}

inline Kernel find(const char* dtype, Op op) {
  static constexpr struct {
    const char* dtype;
    Kernel (*kernel)(Op);
  } kDtypes[] = {
      {"float32", real_kernel<float>},
      {"float64", real_kernel<double>},
      {"bfloat16", narrow_kernel<BFloat16>},
      {"float16", narrow_kernel<Float16>},
      {"int64", real_kernel<int64_t, uint64_t>},
      {"int32", real_kernel<int32_t, uint32_t>},
      {"int16", real_kernel<int16_t, uint16_t>},
      {"int8", real_kernel<int8_t, uint8_t>},
      {"uint64", real_kernel<uint64_t>},
      {"uint32", real_kernel<uint32_t>},
      {"uint16", real_kernel<uint16_t>},
      {"uint8", real_kernel<uint8_t>},
      {"bool", bool_kernel},
      {"complex128", complex_kernel<double>},
      {"complex64", complex_kernel<float>},
      {"complex32", narrow_kernel<Float16, complex_kernel<float>>},
      {"float8_e4m3fn", narrow_kernel<Float8E4M3Fn>},
      {"float8_e5m2", narrow_kernel<Float8E5M2>},
      {"float8_e4m3fnuz", narrow_kernel<Float8E4M3Fnuz>},
      {"float8_e5m2fnuz", narrow_kernel<Float8E5M2Fnuz>},
  };
  for (const auto& entry : kDtypes) {
    if (std::strcmp(entry.dtype, dtype) == 0) return entry.kernel(op);
  }
  return kNone;
}

}  // namespace
}  // namespace commcheck::reduce
