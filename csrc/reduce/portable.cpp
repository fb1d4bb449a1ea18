#include "reduce/loops.h"

namespace commcheck::reduce {

constexpr Variant kPortable{"portable", find};

}  // namespace commcheck::reduce
