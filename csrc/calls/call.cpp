#include "calls/call.h"

#include "calls/arrays.h"
#include "guard/signature.h"
#include "host/call_log.h"
#include "host/clock.h"

namespace commcheck::calls {
namespace {

constexpr size_t kMostKinds = 1024;
constexpr size_t kMostHops = 64 << 10;  // an all-gather's route has one for each rank
constexpr const char* kStepNames[] = {"allocate", "confirm", "unpickle"};

struct Names {
  py::handle rounds = intern("rounds"), native = intern("native"), broken = intern("broken"),
             lost_verdict = intern("lost_verdict"), settings = intern("settings"),
             calls = intern("calls"), corruptions = intern("corruptions"),
             finished = intern("finished"), on_links = intern("on_links"),
             number = intern("number"), store = intern("store"), watcher = intern("watcher"),
             client = intern("client"), lost = intern("lost");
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
      host_rounds_type(all.attr("SharedMemoryRounds")),
      link_rounds_type(all.attr("LinkRounds")),
      dumps(py::module_::import("pickle").attr("dumps")),
      load(all.attr("load")) {}

Group::Group(py::handle comm, py::object rounds)
    : rounds(rounds),
      me(comm.attr("group_rank").cast<size_t>()),
      size(comm.attr("size").cast<size_t>()),
      acquire(comm.attr("turn").attr("acquire")),
      release(comm.attr("turn").attr("release")),
      group_ranks(py::dict(comm.attr("group_ranks"))),
      sequence(comm.attr("key").cast<std::string>()),
      room(comm.attr("rounds").attr("max_payload").cast<size_t>()),
      share(comm.attr("share").cast<size_t>()) {
  if (py::isinstance<links::Rounds>(rounds)) {
    links = rounds.cast<links::Rounds*>();
    host = links->host();
  } else {
    host = rounds.cast<host::Rounds*>();
    copies.reset(new host::RecordSlot[size]);
  }
}

bool Call::begin(py::handle group) {
  if (PyList_GET_SIZE(helpers.hooks.ptr()) != 0) return false;
  const Names& name = names();
  comm_ = invoke(helpers.communicator_of, group);
  py_rounds_ = get(comm_, name.rounds);
  py::object on_links;
  if (!py::type::handle_of(py_rounds_).is(helpers.host_rounds_type)) {
    if (!py::type::handle_of(py_rounds_).is(helpers.link_rounds_type)) return false;
    // Once the store is lost, Python keeps each verdict for the next store.
    const py::object client = get(get(get(py_rounds_, name.store), name.watcher), name.client);
    on_links = get(py_rounds_, name.on_links);
    if (on_links.is_none() || PyObject_IsTrue(get(client, name.lost).ptr())) return false;
  }
  py::object state = get(py_rounds_, name.native);
  if (state.is_none()) {
    state = py::capsule(new Group(comm_, on_links ? on_links : py_rounds_.attr("host")),
                        [](void* group) { delete static_cast<Group*>(group); });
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
  continue_in("fail", error.value(), overwrites_input, midway_);
}

void Call::log_once() {
  if (signature_ || resumed_) return;
  const uint64_t number = PyLong_AsUnsignedLongLong(get(comm_, names().calls).ptr()) + 1;
  host::log_call(number, {group_->sequence, PyUnicode_AsUTF8(name_.ptr()), "", view(site_)});
}

const py::object& Call::resumed() {
  if (!resumed_) {
    log_once();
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
    if (kinds.size() >= kMostKinds || group_->hops >= kMostHops) {
      kinds.clear();
      group_->hops = 0;
    }
    found = kinds.emplace(key, std::move(kind)).first;
  }
  kind_ = &found->second;
  return kind_->signature ? kind_ : nullptr;
}

void Call::post_step(Step step, int64_t source, std::string_view payload) {
  py::object& signature = kind_->steps[step];
  if (!signature) {
    signature = py::bytes(helpers.all.attr("sign_step")(name_, kStepNames[step], tag_));
  }
  post(signature, source, payload);
}

void Call::post(py::handle signature, int64_t source, std::string_view payload) {
  log_once();
  signature_ = signature;
  source_ = source;
  payload_ = payload;
  const host::Record record{view(signature), payload, view(site_)};
  if (!group_->links) {
    host().post(record);
  } else if (!in_store_) {
    const uint64_t number = PyLong_AsUnsignedLongLong(get(py_rounds_, names().number).ptr()) + 1;
    py::setattr(py_rounds_, names().number, py::int_(number));
    group_->links->post(number, record, source, false);
  }
  midway_ = true;
}

bool Call::await_on_host() {
  if (!host().spin()) {
    py::gil_scoped_release release;
    host().wait(kAlone);
  }
  if (!host().complete()) return false;
  for (size_t member = 0; member < group_->size; ++member) {
    const auto record = host().read(member, group_->copies[member]);
    if (!record || record->signature != view(signature_)) return false;
    if (source_ < kNobody || source_ == int64_t(member))
      group_->payloads.push_back(record->payload);
  }
  return true;
}

bool Call::await_on_links() {
  if (in_store_) return false;
  {
    py::gil_scoped_release release;
    group_->links->wait(kAlone);
  }
  const links::Summary* verdict = group_->links->verdict();
  if (!verdict) return false;
  for (const auto& each : verdict->payloads) group_->payloads.push_back(each.second);
  return true;
}

const std::vector<std::string_view>& Call::await() {
  auto& payloads = group_->payloads;
  payloads.clear();
  if (!(group_->links ? await_on_links() : await_on_host())) {
    const py::bytes payload(payload_);
    payloads_ = in_store_ ? continue_in("meet", signature_, payload, source_)
                          : hand_over("meet", signature_, payload, source_);
    in_store_ = group_->links && get(py_rounds_, names().on_links).is_none();
    payloads.clear();
    for (const py::handle each : payloads_) payloads.push_back(view(each));
  } else if (resumed_) {
    resumed_.attr("note_all_present")();
  }
  all_present_ = true;
  midway_ = false;
  return payloads;
}

void Call::move(const std::function<bool(double)>& pump, py::handle part) {
  try {
    py::gil_scoped_release release;
    if (pump(kAlone)) return;
  } catch (const std::system_error&) {  // a broken link fails again, and Python reports it
  }
  const py::cpp_function rest(
      [&](double seconds) { return without_gil([&] { return pump(seconds); }); });
  midway_ = true;  // the handler of a signal that came meanwhile runs now
  part.is_none() ? continue_in("move_on_host", rest) : continue_in("move_on_links", part, rest);
  midway_ = false;
}

}  // namespace commcheck::calls
