#include "calls/call.h"

#include "calls/arrays.h"
#include "guard/signature.h"
#include "host/call_log.h"
#include "host/clock.h"

namespace commcheck::calls {
namespace {

constexpr size_t kMostKinds = 1024;
constexpr const char* kStepNames[] = {"allocate", "confirm", "unpickle"};

struct Names {
  py::handle rounds = intern("rounds"), native = intern("native"), broken = intern("broken"),
             lost_verdict = intern("lost_verdict"), settings = intern("settings"),
             calls = intern("calls"), corruptions = intern("corruptions"),
             finished = intern("finished");
};

const Names& names() {
  static const Names all;
  return all;
}

py::object get(py::handle object, py::handle name) {
  return own(PyObject_GetAttr(object.ptr(), name.ptr()));
}

bool is_positive_number(PyObject* value) {
  if (PyFloat_CheckExact(value)) return PyFloat_AS_DOUBLE(value) > 0;
  int overflow = 0;
  return PyLong_CheckExact(value) && PyLong_AsLongAndOverflow(value, &overflow) > 0;
}

void put(std::string& key, int64_t word) {
  key.append(reinterpret_cast<const char*>(&word), sizeof word);
}

// A tag or an op.
bool put_label(std::string& key, PyObject* label) {
  if (PyLong_CheckExact(label)) {
    int overflow = 0;
    put(key += 'i', PyLong_AsLongLongAndOverflow(label, &overflow));
    return !overflow;
  }
  if (!PyUnicode_CheckExact(label)) {
    key += 'n';
    return label == Py_None;
  }
  const size_t width = PyUnicode_KIND(label);
  put(key += static_cast<char>(width), PyUnicode_GET_LENGTH(label));
  key.append(static_cast<const char*>(PyUnicode_DATA(label)), PyUnicode_GET_LENGTH(label) * width);
  return true;
}

}  // namespace

Helpers::Helpers(py::object all)
    : all(all),
      declined(all.attr("DECLINED")),
      hooks(py::list(all.attr("before_call"))),
      communicator_of(all.attr("communicator_of")),
      rounds_type(all.attr("SharedMemoryRounds")),
      dumps(py::module_::import("pickle").attr("dumps")),
      load(all.attr("load")),
      record_room(all.attr("MAX_PAYLOAD").cast<size_t>()) {}

Group::Group(py::handle comm)
    : host(comm.attr("rounds").attr("host")),
      rounds(host.cast<host::Rounds&>()),
      acquire(comm.attr("turn").attr("acquire")),
      release(comm.attr("turn").attr("release")),
      group_ranks(py::dict(comm.attr("group_ranks"))),
      sequence(comm.attr("key").cast<std::string>()),
      share(comm.attr("share").cast<size_t>()),
      copies(new host::RecordSlot[rounds.size()]),
      payloads(rounds.size()) {}

bool Call::begin(py::handle group) {
  if (PyList_GET_SIZE(helpers.hooks.ptr()) != 0) return false;
  const Names& name = names();
  comm_ = invoke(helpers.communicator_of, group);
  py_rounds_ = get(comm_, name.rounds);
  if (!py::type::handle_of(py_rounds_).is(helpers.rounds_type)) return false;
  py::object state = get(py_rounds_, name.native);
  if (state.is_none()) {
    state = py::capsule(new Group(comm_), [](void* group) { delete static_cast<Group*>(group); });
    py::setattr(py_rounds_, name.native, state);
  }
  group_ = static_cast<Group*>(PyCapsule_GetPointer(state.ptr(), nullptr));
  site_ = find_site();
  started_ = host::running_time();
  return get(comm_, name.broken).is_none() && get(comm_, name.lost_verdict).ptr() == Py_False &&
         !get(comm_, name.settings).is_none() && invoke(group_->acquire, Py_False).ptr() == Py_True;
}

// Where the public function was called.
py::object Call::find_site() {
  PyFrameObject* inner = PyEval_GetFrame();
  PyFrameObject* frame = inner ? PyFrame_GetBack(inner) : nullptr;
  if (frame == nullptr) return py::bytes("?");  // called from C, as by atexit
  const py::object held = own(reinterpret_cast<PyObject*>(frame));
  const py::object code = own(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const int instruction = guard::last_instruction(frame);
  const size_t hash = reinterpret_cast<uintptr_t>(code.ptr()) / 16 + instruction / 2;
  Helpers::Site& known = helpers.sites[hash % helpers.sites.size()];
  if (known.code.is(code) && known.instruction == instruction) return known.name;

  const py::object stacks = helpers.all.attr("stacks");
  py::bytes name = stacks.attr("name_site")(code.attr("co_filename"), held.attr("f_lineno"));
  if (view(name).empty()) return py::bytes(stacks.attr("call_site")(held));
  // The old entry is freed last, since that can run other code.
  std::exchange(known, {code, name, instruction});
  return std::move(name);
}

void Call::end(bool made) {
  if (resumed_) {
    resumed_.attr("__exit__")(py::none(), py::none(), py::none());
    return;
  }
  if (made) {
    const Names& name = names();
    const py::int_ number(PyLong_AsLongLong(get(comm_, name.calls).ptr()) + 1);
    const py::float_ started(started_);
    const py::int_ thread(PyThread_get_thread_ident());
    py::setattr(comm_, name.calls, number);
    py::setattr(comm_, name.corruptions, py::int_(0));
    py::setattr(comm_, name.finished,
                own(PyTuple_Pack(4, number.ptr(), site_.ptr(), started.ptr(), thread.ptr())));
  }
  invoke(group_->release);
}

void Call::fail(py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  continue_in("fail", error.value(), overwrites_input);
}

const py::object& Call::resumed() {
  if (!resumed_) {
    resumed_ = helpers.all.attr("ResumedCall")(name_, comm_, timeout_, tag_, site_, started_);
    if (all_present_) resumed_.attr("note_all_present")();
  }
  return resumed_;
}

bool Call::find_root(py::handle rank, long& root) const {
  root = 0;
  if (rank.is_none()) return true;
  if (!PyLong_CheckExact(rank.ptr())) return false;
  PyObject* found = PyDict_GetItem(group_->group_ranks.ptr(), rank.ptr());
  if (found) root = PyLong_AsLong(found);
  return found;
}

const Kind* Call::describe(long root, const ArrayView* array, py::handle op) {
  if (!timeout_.is_none() && !is_positive_number(timeout_.ptr())) {
    helpers.all.attr("settings").attr("seconds")(timeout_);
  }
  std::string& key = group_->key;
  key.clear();
  put(key, reinterpret_cast<intptr_t>(name_.ptr()));
  put(key, root);
  if (array) {
    put(key, reinterpret_cast<intptr_t>(array->dtype.ptr()));
    put(key, array->dimensions);
    key.append(reinterpret_cast<const char*>(array->shape), array->dimensions * sizeof(int64_t));
  }
  if (!put_label(key, tag_.ptr()) || !put_label(key, op.ptr())) return nullptr;

  auto& kinds = group_->kinds;
  auto found = kinds.find(key);
  if (found == kinds.end()) {
    const py::object facts = helpers.all.attr("describe")(name_, comm_, root, tag_,
                                                          array ? array->value : py::none(), op);
    Kind kind;
    if (array) kind.dtype = array->dtype;
    if (!facts.is_none()) {
      std::string dtype;
      std::tie(kind.signature, dtype, kind.itemsize, kind.empty) =
          facts.cast<std::tuple<py::bytes, std::string, size_t, py::object>>();
      kind.complex = dtype.find("complex") != std::string::npos;
      if (!op.is_none()) kind.kernel = reduce::find_kernel(dtype, op.cast<std::string>());
    }
    if (kinds.size() >= kMostKinds) kinds.clear();
    found = kinds.emplace(key, std::move(kind)).first;
  }
  kind_ = &found->second;
  return kind_->signature ? kind_ : nullptr;
}

void Call::post(Step step, std::string_view payload) {
  py::object& signature = kind_->steps[step];
  if (!signature) {
    signature = py::bytes(helpers.all.attr("sign_step")(name_, kStepNames[step], tag_));
  }
  post(signature, payload);
}

void Call::post(py::handle signature, std::string_view payload) {
  if (!signature_) {
    const uint64_t number = PyLong_AsUnsignedLongLong(get(comm_, names().calls).ptr()) + 1;
    host::log_call(number, {group_->sequence, PyUnicode_AsUTF8(name_.ptr()), "", view(site_)});
  }
  signature_ = signature;
  rounds().post({view(signature), payload, view(site_)});
}

bool Call::read_unanimous() {
  if (!rounds().complete()) return false;
  for (size_t member = 0; member < rounds().size(); ++member) {
    const auto record = rounds().read(member, group_->copies[member]);
    if (!record || record->signature != view(signature_)) return false;
    group_->payloads[member] = record->payload;
  }
  return true;
}

const std::vector<std::string_view>& Call::await() {
  if (!rounds().spin()) {
    py::gil_scoped_release release;
    rounds().wait(kAlone);
  }
  if (!read_unanimous()) {
    payloads_ = hand_over("await_round", signature_);
    for (size_t member = 0; member < rounds().size(); ++member) {
      group_->payloads[member] = view(py::bytes(payloads_[py::int_(member)]));
    }
  } else if (resumed_) {
    resumed_.attr("note_all_present")();
  }
  all_present_ = true;
  return group_->payloads;
}

void Call::move(const std::function<bool(double)>& pump) {
  const auto without_gil = [&pump](double seconds) {
    py::gil_scoped_release release;
    return pump(seconds);
  };
  if (without_gil(kAlone)) return;
  resumed().attr("move")("moving data through shared memory", py::cpp_function(without_gil));
}

}  // namespace commcheck::calls
