#include "host/all_reduce.h"

#include <cstring>
#include <stdexcept>

#include "crc32c/crc32c.h"
#include "host/store_policy.h"

namespace commcheck::host {
namespace {

constexpr size_t kSlots = sizeof Seat::ring / AllReduce::kStageBytes;
// Pieces begin at a cache line, which is also a whole number of items.
constexpr size_t kLine = 64;

}  // namespace

AllReduce::AllReduce(const Rounds& rounds, const reduce::Kernel& kernel, char* data, size_t size,
                     size_t chunk_bytes, char* backup)
    : rounds_(rounds),
      kernel_(kernel),
      data_(data),
      backup_(backup),
      size_(size),
      chunk_bytes_(chunk_bytes),
      own_(rounds.own()),
      stages_((size + kStageBytes - 1) / kStageBytes),
      origin_(rounds.number() << 32),
      sources_(rounds.size()) {
  if (size == 0 || kLine % kernel.itemsize || chunk_bytes == 0 || chunk_bytes % kStageBytes) {
    throw std::invalid_argument("the array cannot be cut into stages");
  }
  crcs_.resize((size + chunk_bytes - 1) / chunk_bytes * rounds.size() * kCrcs);
}

AllReduce::Piece AllReduce::piece(size_t stage, size_t owner) const {
  const size_t size = stage_size(stage), lines = (size + kLine - 1) / kLine;
  const auto start = [&](size_t at) { return std::min(size, lines * at / rounds_.size() * kLine); };
  return {start(owner), start(owner + 1) - start(owner)};
}

char* AllReduce::slot(size_t member, size_t stage) const {
  return reinterpret_cast<char*>(&rounds_.seat(member).ring) + stage % kSlots * kStageBytes;
}

uint32_t& AllReduce::crc(Crc which, size_t member, size_t stage) {
  return crcs_[(stage * kStageBytes / chunk_bytes_ * rounds_.size() + member) * kCrcs + which];
}

std::vector<uint32_t> AllReduce::digests(size_t member, size_t owner, Crc inputs) const {
  const size_t stride = rounds_.size() * kCrcs;
  std::vector<uint32_t> row(crcs_.size() / stride);
  for (size_t chunk = 0; chunk < row.size(); ++chunk) {
    const uint32_t* crcs = &crcs_[chunk * stride];
    row[chunk] = crc32c::extend(crcs[member * kCrcs + inputs], &crcs[owner * kCrcs + kResult], 4);
  }
  return row;
}

bool AllReduce::others_passed(Cursor cursor, size_t stage) const {
  for (size_t member = 0; member < rounds_.size(); ++member) {
    if (member != own_ && !passed((rounds_.seat(member).stages.*cursor).load(), origin_, stage)) {
      return false;
    }
  }
  return true;
}

void AllReduce::advance(Cursor cursor, size_t& done) {
  (rounds_.seat(own_).stages.*cursor).store(origin_ + ++done);
  ring(rounds_.bell());
}

bool AllReduce::can_send() const {
  return sent_ < stages_ && (sent_ < kSlots || others_passed(&Stages::collected, sent_ - kSlots));
}

void AllReduce::send() {
  const size_t stage = sent_;
  const char* input = data_ + stage * kStageBytes;
  for (size_t owner = 0; owner < rounds_.size(); ++owner) {
    if (owner == own_) continue;
    const auto [offset, size] = piece(stage, owner);
    uint32_t& digest = crc(kSent, owner, stage);
    digest = write_to_ring(digest, slot(own_, stage) + offset, input + offset, size);
  }
  advance(&Stages::sent, sent_);
  if (backup_) std::memcpy(backup_ + stage * kStageBytes, input, stage_size(stage));
}

void AllReduce::fold() {
  const size_t stage = folded_;
  const auto [offset, size] = piece(stage, own_);
  char* const own = data_ + stage * kStageBytes + offset;
  for (size_t member = 0; member < rounds_.size(); ++member) {
    sources_[member] = {slot(member, stage) + offset, &crc(kReceived, member, stage)};
  }
  sources_[own_] = {own};
  reduce::fold(kernel_, sources_.data(), sources_.size(), {own}, size);
  uint32_t& digest = crc(kResult, own_, stage);
  digest = write_to_ring(digest, slot(own_, stage) + offset, own, size);
  advance(&Stages::folded, folded_);
}

void AllReduce::collect() {
  const size_t stage = collected_;
  for (size_t owner = 0; owner < rounds_.size(); ++owner) {
    if (owner == own_) continue;
    const auto [offset, size] = piece(stage, owner);
    uint32_t& digest = crc(kResult, owner, stage);
    digest = crc32c::copy(digest, data_ + stage * kStageBytes + offset, slot(owner, stage) + offset,
                          size);
  }
  advance(&Stages::collected, collected_);
}

bool AllReduce::pump(double seconds) {
  // Finishing stages comes first, so that few are open and their bytes are still in the cache.
  const auto step = [this] {
    if (can_fold()) return fold(), true;
    if (can_collect()) return collect(), true;
    return can_send() && (send(), true);
  };
  return pump_until(
      rounds_, seconds, [this] { return collected_ == stages_; },
      [this] { return can_fold() || can_collect() || can_send(); }, step);
}

void AllReduce::undo() {
  if (backup_) std::memcpy(data_, backup_, std::min(size_, folded_ * kStageBytes));
}

}  // namespace commcheck::host
