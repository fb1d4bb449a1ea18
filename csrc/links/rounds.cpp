#include "links/rounds.h"

namespace commcheck::links {

Rounds::Rounds(host::Rounds* host, Tree* tree, std::vector<uint32_t> local)
    : host_(host), tree_(tree), local_(std::move(local)) {
  if (local_.size() != (host ? host->size() : 1) || !(host || tree)) {
    throw std::invalid_argument("the ranks do not fit the host");
  }
}

void Rounds::post(uint64_t number, const host::Record& record, int64_t source, bool failed) {
  if (host_) host_->post(record);
  number_ = number;
  stage_ = kOnHost;
  if (!tree_) return;
  own_ = {!failed, source, std::string(record.signature), {}};
  if (!host_ && !failed) own_.add(local_[0], record.payload);
}

bool Rounds::wait(double seconds) {
  const auto deadline = host::after(seconds);
  if (stage_ == kOnHost && !tree_) {
    if (!host_->wait_published(seconds)) return false;
    accept(host_->published());
    stage_ = kOver;
  }
  if (stage_ == kOnHost) {
    if (host_ && !host_->wait(seconds)) return false;
    if (host_) add_host_records();
    tree_->post(number_, std::move(own_));
    stage_ = kInTree;
  }
  if (stage_ == kInTree) {
    if (!tree_->wait(std::chrono::duration<double>(deadline - Clock::now()).count())) return false;
    const std::string frame = tree_->verdict().second;
    if (accept(frame) && host_) host_->publish(frame);
    stage_ = kOver;
  }
  return true;
}

void Rounds::add_host_records() {
  host::RecordSlot copy;
  for (size_t member = 0; own_.unanimous && member < local_.size(); ++member) {
    const auto record = host_->read(member, copy);
    own_.unanimous = record && record->signature == own_.signature;
    own_.unanimous ? own_.add(local_[member], record->payload) : own_.payloads.clear();
  }
}

bool Rounds::accept(std::string_view frame) {
  auto summary = decode(frame, number_);
  if (!summary || !summary->unanimous) return false;
  const std::lock_guard lock(mutex_);
  latest_ = {number_, std::move(*summary)};
  return true;
}

std::pair<uint64_t, Summary> Rounds::latest() const {
  if (tree_) {  // the rank may be held up before it has read this one
    const auto [number, frame] = tree_->verdict();
    const auto summary = decode(frame, number);
    if (summary && summary->unanimous) return {number, *summary};
  }
  const std::lock_guard lock(mutex_);
  return latest_;
}

}  // namespace commcheck::links
