// As _ops/arrays.py.
#include <cstring>

#include "calls/arrays.h"
#include "calls/collectives.h"
#include "calls/transfer.h"
#include "host/process.h"

namespace commcheck::calls {
namespace {

void fill(char* data, size_t size, std::string_view payload) {
  require_size(payload, size);
  std::memcpy(data, payload.data(), size);
}

}  // namespace

py::object barrier(Call& call) {
  if (!call.describe(Call::kNoRoot)) return {};
  call.post();
  call.await();
  return py::none();
}

py::object broadcast_array(Call& call, py::handle value, py::handle src) {
  long root;
  ArrayView array;
  if (!call.find_root(src, root) || !array.inspect(value)) return {};
  const bool sending = static_cast<size_t>(root) == call.rounds().own();
  const Kind* kind = call.describe(root, &array);
  if (!kind || !array.open(*kind, !sending)) return {};

  if (array.size <= call.helpers.record_room) {
    call.post({array.data, sending ? array.size : 0});
    const std::string_view payload = call.await()[root];
    if (!sending) fill(array.data, array.size, payload);
  } else {
    call.post();
    stream_from_root(call, root, array.data, array.size);
  }
  return py::reinterpret_borrow<py::object>(value);
}

py::object gather_arrays(Call& call, py::handle value, py::handle dst) {
  long root = Call::kNoRoot;
  ArrayView array;
  if ((dst && !call.find_root(dst, root)) || !array.inspect(value)) return {};
  const Kind* kind = call.describe(root, &array);
  if (!kind || !array.open(*kind, false)) return {};

  const size_t me = call.rounds().own(), size = array.size;
  const bool sending = static_cast<size_t>(root) != me, receiving = !dst || !sending;
  py::list results;
  std::vector<char*> slots(receiving ? call.rounds().size() : 0);
  for (char*& slot : slots) {
    const py::object result = invoke(kind->empty);
    if ((slot = memory_of_new(result)) == nullptr) return {};
    host::prefer_huge_pages(slot, size);
    results.append(result);
  }
  if (size <= call.group().share) {
    call.post({array.data, sending ? size : 0});
    const auto& payloads = call.await();
    for (size_t sender = 0; sender < slots.size(); ++sender) {
      fill(slots[sender], size,
           sender == me ? std::string_view(array.data, size) : payloads[sender]);
    }
  } else {
    if (receiving) {
      py::gil_scoped_release release;
      std::memcpy(slots[me], array.data, size);
    }
    call.post();
    stream_to_root(call, root, array.data, slots, size);
  }
  return receiving ? py::object(results) : py::none();
}

}  // namespace commcheck::calls
