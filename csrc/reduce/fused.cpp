// Sums whose additions run in the shadow of the checksum's multiplications, on the same registers.
#include "crc32c/x86.h"
#include "reduce/variant.h"

namespace commcheck::reduce {
namespace {

// An input of the checksum that also adds every vector that it hands out.
template <class T>
struct Adding {
  const char *source, *end, *other;
  char* destination;

  size_t left() const { return end - source; }

  template <class Vector, bool>
  Vector take() {
    typedef T Values __attribute__((vector_size(sizeof(Vector))));
    Vector taken = crc32c::load<Vector>(source);
    crc32c::hide_origin(taken);
    Values sum = crc32c::load<Values>(other) + reinterpret_cast<Values>(taken);
    sum = sum == sum ? sum : T(__builtin_nan(""));
    std::memcpy(destination, &sum, sizeof sum);
    source += sizeof sum, other += sizeof sum, destination += sizeof sum;
    return taken;
  }
};

template <class T>
uint32_t add(uint32_t crc, void* out, const void* other, const void* checked, size_t bytes) {
  const char* from = static_cast<const char*>(checked);
  Adding<T> input{from, from + bytes, static_cast<const char*>(other), static_cast<char*>(out)};
  return ~crc32c::fold_vectors<crc32c::X86Word, crc32c::Lanes256>(~crc, input);
}

}  // namespace

constexpr Kernel::AddChecked kAddCheckedFloat32 = add<float>, kAddCheckedFloat64 = add<double>;

}  // namespace commcheck::reduce
