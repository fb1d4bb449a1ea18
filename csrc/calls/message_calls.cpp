// As _transport/messages.py, for messages of one part, and as _ops/strings.py and objects.py.
#include <cstring>

#include "calls/collectives.h"
#include "calls/transfer.h"

namespace commcheck::calls {
namespace {

constexpr char kEnclosed = '=', kAnnounced = '>';
constexpr const char* kExact = "surrogatepass";
// From about here pickle's own copy costs more than _ops/pickling, which makes none.
constexpr long kLongestPickle = 64 << 10;

struct Announcement {
  uint64_t parts, size;
};

void post_note(Call& call, int64_t source, std::string_view message, size_t room) {
  std::string& note = call.group().key;
  if (message.size() <= room) {
    note.assign(1, kEnclosed).append(message);
  } else {
    const Announcement announced{1, message.size()};
    note.assign(1, kAnnounced).append(reinterpret_cast<const char*>(&announced), sizeof announced);
  }
  call.post(source, note);
}

bool is_enclosed(std::string_view note) { return !note.empty() && note[0] == kEnclosed; }

// `bytes` holds the root's message, and is null elsewhere. Returns the message, or nothing if
// Python must move it. It lives in `bytes` or in the last round's records.
std::optional<std::string_view> broadcast_message(Call& call, long root, py::object& bytes) {
  bytes ? post_note(call, root, view(bytes), call.group().room) : call.post(root);
  const std::string_view note = call.await().at(0);
  if (is_enclosed(note)) return note.substr(1);
  Announcement announced{};
  note.copy(reinterpret_cast<char*>(&announced), sizeof announced, 1);
  if (announced.parts != 1 || call.group().links) return std::nullopt;
  if (!bytes) bytes = own(PyBytes_FromStringAndSize(nullptr, announced.size));
  call.post_step(kAllocate);
  stream_from_root(call, root, PyBytes_AS_STRING(bytes.ptr()), announced.size);
  return view(bytes);
}

py::object as_message(const py::object& bytes) {
  return bytes ? py::object(py::make_tuple(bytes)) : py::none();
}

// Whether an object is small, and pickles without any code of the program's or of a library's.
bool is_plain(PyObject* object, long& room, int depth = 0) {
  if ((room -= 16) < 0 || depth > 16) return false;
  if (PyUnicode_CheckExact(object)) return (room -= PyUnicode_GET_LENGTH(object)) >= 0;
  if (PyBytes_CheckExact(object)) return (room -= PyBytes_GET_SIZE(object)) >= 0;
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object),
                       [&](PyObject* item) { return is_plain(item, room, depth + 1); });
  }
  if (PyDict_CheckExact(object)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value);) {
      if (!is_plain(key, room, depth + 1) || !is_plain(value, room, depth + 1)) return false;
    }
    return true;
  }
  return object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
         PyFloat_CheckExact(object);
}

// Null unless the object is plain.
py::object dump(Call& call, py::handle object) {
  long room = kLongestPickle;
  if (!is_plain(object.ptr(), room)) return {};
  return invoke(call.helpers.dumps, object, py::int_(5));
}

py::object load(Call& call, std::string_view message, py::object bytes = {}) {
  return invoke(call.helpers.load, py::make_tuple(bytes ? bytes : py::bytes(message)));
}

py::object after_unpickling(Call& call, py::object result) {
  call.post_step(kUnpickle);
  call.await();
  return result;
}

}  // namespace

py::object broadcast_str(Call& call, py::handle text, py::handle src) {
  long root;
  if (!call.find_root(src, root)) return {};
  const bool sending = static_cast<size_t>(root) == call.group().me;
  if ((sending && !PyUnicode_CheckExact(text.ptr())) || !call.describe(root)) return {};
  py::object bytes;
  if (sending) bytes = own(PyUnicode_AsEncodedString(text.ptr(), "utf-8", kExact));
  const auto message = broadcast_message(call, root, bytes);
  if (!message) bytes = call.hand_over("broadcast_message", root, as_message(bytes))[py::int_(0)];
  if (sending) return py::reinterpret_borrow<py::object>(text);
  return own(message ? PyUnicode_DecodeUTF8(message->data(), message->size(), kExact)
                     : PyUnicode_FromEncodedObject(bytes.ptr(), "utf-8", kExact));
}

py::object broadcast_object(Call& call, py::handle object, py::handle src) {
  long root;
  if (!call.find_root(src, root) || !call.describe(root)) return {};
  const bool sending = static_cast<size_t>(root) == call.group().me;
  py::object bytes;
  if (sending && !(bytes = dump(call, object))) return {};
  const auto message = broadcast_message(call, root, bytes);
  if (!message) return call.hand_over("broadcast_object", root, object, as_message(bytes));
  return after_unpickling(
      call, sending ? py::reinterpret_borrow<py::object>(object) : load(call, *message, bytes));
}

py::object gather_objects(Call& call, py::handle object, py::handle dst) {
  long root = Call::kNoRoot;
  if ((dst && !call.find_root(dst, root)) || !call.describe(root)) return {};
  const py::object bytes = dump(call, object);
  if (!bytes || view(bytes).size() > call.group().share) return {};
  const bool receiving = !dst || static_cast<size_t>(root) == call.group().me;
  post_note(call, kEverybody, view(bytes), call.group().share);
  const auto& notes = call.await();
  if (!std::all_of(notes.begin(), notes.end(), is_enclosed)) {
    const py::object to = dst ? py::object(py::int_(root)) : py::none();
    const py::object results = call.hand_over("gather_objects", to, object);
    return receiving ? results : py::none();
  }
  if (!receiving) return after_unpickling(call, py::none());
  py::list results;
  for (const std::string_view note : notes) results.append(load(call, note.substr(1)));
  return after_unpickling(call, results);
}

}  // namespace commcheck::calls
