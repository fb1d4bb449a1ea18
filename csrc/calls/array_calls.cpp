// As _ops/arrays.py.
#include <cstring>

#include "calls/arrays.h"
#include "calls/collectives.h"
#include "calls/route.h"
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
  call.post(kNobody);
  call.await();
  return py::none();
}

py::object broadcast_array(Call& call, py::handle value, py::handle src) {
  long root;
  ArrayView array;
  if (!call.find_root(src, root) || !array.inspect(value)) return {};
  const bool sending = static_cast<size_t>(root) == call.group().me;
  const Kind* kind = call.describe(root, &array);
  if (!kind || !array.open(*kind, !sending)) return {};

  if (array.size <= call.group().room) {
    call.post(root, {array.data, sending ? array.size : 0});
    const std::string_view payload = call.await().at(0);
    if (!sending) fill(array.data, array.size, payload);
  } else if (!call.is_on_links()) {
    call.post(kNobody);
    stream_from_root(call, root, array.data, array.size);
  } else {
    const Route* route = find_route(call, "broadcast", root, array.size);
    if (!route) return {};
    call.post(kNobody);
    if (!follow_route(call, *route, "broadcast", root, array.data, {}, array.size)) {
      call.hand_over("broadcast_array", root, value);
    }
  }
  return py::reinterpret_borrow<py::object>(value);
}

py::object gather_arrays(Call& call, py::handle value, py::handle dst) {
  long root = Call::kNoRoot;
  ArrayView array;
  if ((dst && !call.find_root(dst, root)) || !array.inspect(value)) return {};
  const Kind* kind = call.describe(root, &array);
  if (!kind || !array.open(*kind, false)) return {};

  const size_t me = call.group().me, size = array.size;
  const bool rides = size <= call.group().share;
  const Route* route = nullptr;
  if (!rides && call.is_on_links() && !(route = find_route(call, "gather", root, size))) return {};
  const bool sending = static_cast<size_t>(root) != me, receiving = !dst || !sending;
  py::list results;
  std::vector<char*> slots(receiving ? call.group().size : 0);
  for (char*& slot : slots) {
    const py::object result = invoke(kind->empty);
    if ((slot = memory_of_new(result)) == nullptr) return {};
    host::prefer_huge_pages(slot, size);
    results.append(result);
  }
  if (rides) {
    call.post(kEverybody, {array.data, sending ? size : 0});
    const auto& payloads = call.await();
    for (size_t sender = 0; sender < slots.size(); ++sender) {
      fill(slots[sender], size,
           sender == me ? std::string_view(array.data, size) : payloads.at(sender));
    }
  } else {
    if (receiving) {
      py::gil_scoped_release release;
      std::memcpy(slots[me], array.data, size);
    }
    call.post(kNobody);
    if (!route) {
      stream_to_root(call, root, array.data, slots, size);
    } else if (!follow_route(call, *route, "gather", root, array.data, slots, size)) {
      return call.hand_over("gather_arrays", root, value);
    }
  }
  return receiving ? py::object(results) : py::none();
}

}  // namespace commcheck::calls
