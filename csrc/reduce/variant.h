// The kernels for one instruction set. Each lives in a file compiled for it.
#pragma once

#include "reduce/reduce.h"

namespace commcheck::reduce {

enum class Op { kSum, kAvg, kProd, kMin, kMax };

struct Variant {
  const char* name;
  // Plain arguments only: a library's inline function would be compiled for this instruction set,
  // and the linker could choose that copy for everybody. `combine` is null if there is no kernel.
  Kernel (*find)(const char* dtype, Op op);
};

extern const Variant kPortable, kAvx2, kAvx512;
extern const Kernel::AddChecked kAddCheckedFloat32, kAddCheckedFloat64;

}  // namespace commcheck::reduce
