#include <algorithm>
#include <cstring>

#include "crc32c/crc32c.h"
#include "reduce/reduce.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace commcheck::reduce {
namespace {

// A block is checksummed, combined and written while it is in the first-level cache.
constexpr size_t kBlockBytes = 8192;

// Rounds to nearest and keeps subnormals, also after torch.set_flush_denormal(True) on one rank.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(get()) {
    if (unusual()) set(kStandard);
  }
  ~StandardFloatMode() {
    if (unusual()) set(saved_);
  }

 private:
  bool unusual() const { return (saved_ & ~kFlags) != kStandard; }
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80, kFlags = 0x3f;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kStandard = 0, kFlags = 0;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kStandard = 0, kFlags = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  const uint64_t saved_;
};

// A checked source is read once, so its checksum describes what is combined even if it changes.
const void* read(const Source& source, size_t offset, size_t size, char* spare) {
  const char* data = static_cast<const char*>(source.data) + offset;
  if (source.crc == nullptr) return data;
  *source.crc = crc32c::copy(*source.crc, spare, data, size);
  return spare;
}

void fold_block(const Kernel& kernel, const Source* sources, size_t count,
                const Destination& destination, size_t offset, size_t size) {
  alignas(64) char total[kBlockBytes], operand[kBlockBytes], narrow[kBlockBytes / 2];
  const bool widened = kernel.narrow_size != 0 && count > 1;
  const size_t floats = widened ? size / kernel.narrow_size : 0;
  const size_t wide_size = widened ? 4 * floats : size;
  const auto fetch = [&](const Source& source, char* spare) -> const void* {
    if (!widened) return read(source, offset, size, spare);
    kernel.widen(spare, read(source, offset, size, narrow), floats);
    return spare;
  };
  char* const out = static_cast<char*>(destination.data) + offset;
  char* const last = widened || destination.crc != nullptr ? total : out;

  const bool fused = kernel.add_checked != nullptr && size % 128 == 0;
  // The first sum commutes, and only its second operand can be checked on the way.
  const bool swapped = fused && count > 1 && sources[1].crc == nullptr;
  const void* result = fetch(sources[swapped], total);
  for (size_t i = 1; i < count; ++i) {
    char* const to = i + 1 == count ? last : total;
    const Source& next = sources[i == 1 && swapped ? 0 : i];
    if (fused && next.crc != nullptr) {
      const char* const data = static_cast<const char*>(next.data) + offset;
      *next.crc = kernel.add_checked(*next.crc, to, result, data, size);
    } else {
      kernel.combine(to, result, fetch(next, operand), wide_size);
    }
    result = to;
  }
  if (kernel.divide != nullptr && count > 1) kernel.divide(last, wide_size, count);
  if (widened) {
    char* const to = destination.crc != nullptr ? narrow : out;
    kernel.narrow(to, total, floats);
    result = to;
  }
  if (destination.crc != nullptr) {
    *destination.crc = result == out ? crc32c::extend(*destination.crc, out, size)
                                     : crc32c::copy(*destination.crc, out, result, size);
  } else if (result != out) {
    std::memcpy(out, result, size);
  }
  if (destination.copy != nullptr) {
    std::memmove(static_cast<char*>(destination.copy) + offset, result, size);
  }
}

}  // namespace

void fold(const Kernel& kernel, const Source* sources, size_t count, Destination destination,
          size_t bytes) {
  const StandardFloatMode mode;
  const size_t block = kernel.narrow_size != 0 ? kBlockBytes / 4 * kernel.narrow_size : kBlockBytes;
  for (size_t offset = 0; offset < bytes; offset += block) {
    fold_block(kernel, sources, count, destination, offset, std::min(block, bytes - offset));
  }
}

}  // namespace commcheck::reduce
