#include "guard/journal.h"

#include <algorithm>
#include <map>
#include <utility>

#include "guard/arena.h"
#include "host/call_log.h"

namespace commcheck::guard {

Entry::Entry(std::shared_ptr<const CallKind> subject, uint64_t number)
    : subject(std::move(subject)), number(number), started(host::running_time()) {}

host::CallHashes Entry::hashes() const {
  return {key(),   subject->required_hash, subject->optional_hash, subject->balance, subject->label,
          previous};
}

void Entry::set_state(State next) {
  state = next;
  if (!ended && (state == State::kDone || state == State::kCutOff)) ended = host::running_time();
}

EntryPtr EntryRing::add(std::shared_ptr<const CallKind> subject, uint64_t number, State state) {
  Numbering& sequence = *subject->sequence;
  auto entry = share(Entry(std::move(subject), number ? number : sequence.count + 1));
  entry->set_state(state);
  sequence.count = entry->number;
  if (const std::string_view text = entry->subject->logged; !text.empty()) {
    host::log_call(entry->number, {text});
  }

  // Freeing an entry can run Python code, and so other threads. These are freed last.
  const EntryPtr last = std::exchange(last_[&sequence], entry);
  const EntryPtr stale = std::exchange(fresh_[&sequence], entry);
  const EntryPtr oldest = std::exchange(ring_[added_++ % ring_.size()], entry);
  if (last && last->subject->required_hash == entry->subject->required_hash) {
    entry->previous = last->subject->label;
  }
  return entry;
}

void EntryRing::forget(const Numbering& sequence) {
  const auto last = last_.extract(&sequence);  // freed only once the table is whole again
}

EntryPtr EntryRing::find(uint64_t key) const {
  for (size_t age = 1; age <= std::min(added_, ring_.size()); ++age) {
    const EntryPtr& entry = ring_[(added_ - age) % ring_.size()];
    if (entry->key() == key) return entry;
  }
  for (const auto& [_, entry] : last_) {
    if (entry->key() == key) return entry;
  }
  return nullptr;
}

std::vector<EntryPtr> EntryRing::latest(size_t count) const {
  std::vector<EntryPtr> entries;
  for (size_t age = std::min({count, added_, ring_.size()}); age > 0; --age) {
    entries.push_back(ring_[(added_ - age) % ring_.size()]);
  }
  return entries;
}

std::vector<EntryPtr> EntryRing::up_to(const Numbering& sequence, uint64_t number,
                                       size_t count) const {
  std::vector<EntryPtr> known = latest(ring_.size());
  if (const auto last = last_.find(&sequence); last != last_.end()) known.push_back(last->second);

  // Digests are added as their calls finish, in any order.
  std::map<uint64_t, EntryPtr> chosen;
  for (EntryPtr& entry : known) {
    if (entry->subject->sequence != &sequence || entry->number > number) continue;
    chosen[entry->number] = entry;
    if (chosen.size() > count) chosen.erase(chosen.begin());
  }
  std::vector<EntryPtr> entries;
  for (const auto& [_, entry] : chosen) entries.push_back(entry);
  return entries;
}

void EntryRing::refresh(EntryPtr entry) { fresh_[entry->subject->sequence].swap(entry); }

std::vector<EntryPtr> EntryRing::fresh() const {
  std::vector<EntryPtr> entries;
  for (const auto& [_, entry] : fresh_) entries.push_back(entry);
  return entries;
}

std::vector<EntryPtr> EntryRing::take_fresh(const std::vector<const Numbering*>& except) {
  decltype(fresh_) taken;
  taken.swap(fresh_);
  for (const Numbering* sequence : except) fresh_.insert(taken.extract(sequence));
  std::vector<EntryPtr> entries;
  for (const auto& [_, entry] : taken) entries.push_back(entry);
  return entries;
}

}  // namespace commcheck::guard
