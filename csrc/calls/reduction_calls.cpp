// As _ops/folding.py, and with the same bits.
#include "calls/arrays.h"
#include "calls/collectives.h"
#include "calls/transfer.h"
#include "host/all_reduce.h"

namespace commcheck::calls {
namespace {

// Python moves a large array by plans. So the stages are used only if every rank offers them.
constexpr std::string_view kOffer = "stages";
// Up to here an error leaves the input unchanged.
constexpr size_t kProtectedBytes = 4 << 20;

// Memory for a copy of the input. It is kept, since new pages would cost more than the call.
class Backup {
 public:
  explicit Backup(size_t size) {
    if (size > kProtectedBytes) return;
    memory_ = std::move(spare_);
    if (!memory_) memory_.reset(new char[kProtectedBytes]);
  }
  ~Backup() {
    if (memory_) spare_ = std::move(memory_);
  }
  char* data() const { return memory_.get(); }

 private:
  static inline std::unique_ptr<char[]> spare_;  // the GIL guards it
  std::unique_ptr<char[]> memory_;
};

void fold_records(Call& call, const reduce::Kernel& kernel, const ArrayView& array) {
  call.post(kEverybody, {array.data, array.size});
  std::vector<reduce::Source> sources;
  sources.reserve(call.group().size);
  for (const std::string_view payload : call.await()) {
    require_size(payload, array.size);
    sources.push_back({payload.data()});
  }
  reduce::fold(kernel, sources.data(), sources.size(), {array.data}, array.size);
}

void confirm(Call& call, const host::AllReduce& stages, size_t size) {
  const size_t me = call.host().own(), ranks = call.host().size();
  uint64_t balance = 0;
  for (size_t peer = 0; peer < ranks; ++peer) {
    if (peer == me) continue;
    balance += host::fingerprint(me, peer, stages.sent_to(peer)) -
               host::fingerprint(peer, me, stages.received_from(peer));
  }
  if (adds_up_to_zero(call, balance)) return;
  py::dict digests;
  for (size_t peer = 0; peer < ranks; ++peer) {
    if (peer == me) continue;
    digests[py::make_tuple(me, peer)] = as_list(stages.sent_to(peer));
    digests[py::make_tuple(peer, me)] = as_list(stages.received_from(peer));
  }
  call.hand_over("explain_damaged_stages", size, digests);
}

void fold_stages(Call& call, const reduce::Kernel& kernel, const ArrayView& array, py::handle op) {
  const Backup backup(array.size);
  call.post(kEverybody, kOffer);
  host::AllReduce stages(call.host(), kernel, array.data, array.size,
                         chunk_bytes(array.size, call.host().size()), backup.data());
  stages.write_ahead();
  const auto& offers = call.await();
  if (!std::all_of(offers.begin(), offers.end(), [](auto offer) { return offer == kOffer; })) {
    call.continue_in("reduce_by_plans", array.value, op);
    return;
  }
  call.overwrites_input = backup.data() == nullptr;
  try {
    call.move([&](double seconds) { return stages.pump(seconds); });
    confirm(call, stages, array.size);
  } catch (...) {
    stages.undo();
    throw;
  }
}

}  // namespace

py::object all_reduce(Call& call, py::handle value, py::handle op) {
  ArrayView array;
  if (!array.inspect(value)) return {};
  const py::object name = PyUnicode_CheckExact(op.ptr()) ? py::reinterpret_borrow<py::object>(op)
                                                         : call.helpers.all.attr("name_of_op")(op);
  const Kind* kind = call.describe(Call::kNoRoot, &array, name);
  if (!kind || !kind->kernel || !array.open(*kind, true)) return {};
  if (array.size <= call.group().share) {
    fold_records(call, *kind->kernel, array);
  } else if (call.is_on_links()) {
    return {};
  } else {
    fold_stages(call, *kind->kernel, array, name);
  }
  return py::reinterpret_borrow<py::object>(value);
}

}  // namespace commcheck::calls
