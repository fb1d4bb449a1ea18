#include "reduce/loops.h"

namespace commcheck::reduce {

constexpr Variant kAvx512{"avx512", find};

}  // namespace commcheck::reduce
