#include "reduce/loops.h"

namespace commcheck::reduce {

constexpr Variant kAvx2{"avx2", find};

}  // namespace commcheck::reduce
