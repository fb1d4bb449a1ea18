// The native forms of the calls in _ops/. Each returns null to decline. `root` is the program's
// argument: a global rank or None. Null stands for all ranks.
#pragma once

#include "calls/call.h"

namespace commcheck::calls {

py::object barrier(Call& call);
py::object broadcast_array(Call& call, py::handle array, py::handle root);
py::object gather_arrays(Call& call, py::handle array, py::handle root);
py::object all_reduce(Call& call, py::handle array, py::handle op);
py::object broadcast_str(Call& call, py::handle text, py::handle root);
py::object broadcast_object(Call& call, py::handle object, py::handle root);
py::object gather_objects(Call& call, py::handle object, py::handle root);

}  // namespace commcheck::calls
