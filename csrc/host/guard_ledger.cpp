#include "host/guard_ledger.h"

#include <cmath>
#include <stdexcept>

#include "sums/summary.h"

namespace commcheck::host {
namespace {

bool crossed(const CallHashes& one, const CallHashes& other, int shift) {
  const auto half = [shift](uint64_t label) { return static_cast<uint32_t>(label >> shift); };
  return half(one.label) != half(one.previous) && half(one.label) == half(other.previous) &&
         half(one.previous) == half(other.label);
}

void merge_sums(CallHashes& sum, const CallHashes& other) {
  using sums::bit_cast;
  const double tolerance = bit_cast<double>(sum.previous) + bit_cast<double>(other.previous);
  const double residual = bit_cast<double>(sum.label) + bit_cast<double>(other.label);
  sum.previous = bit_cast<uint64_t>(tolerance);
  sum.label = sum.previous ? bit_cast<uint64_t>(residual) : sum.label + other.label;
  sum.balance = sum.previous ? std::isfinite(tolerance) && !(std::abs(residual) <= tolerance)
                             : sum.label != 0;
}

// Whether both calls carry something that has a name, and the names differ.
bool named_apart(uint64_t one, uint64_t other) {
  return (one & other & kNamed) && (one ^ other) >> 32;
}

}  // namespace

int merge(CallHashes& sum, const CallHashes& other) {
  if (sum.required_hash != other.required_hash ||
      (sum.optional_hash && other.optional_hash && sum.optional_hash != other.optional_hash)) {
    return kDiffers;
  }
  if (!sum.optional_hash) sum.optional_hash = other.optional_hash;
  if (sum.required_hash % 2 == 0) {
    merge_sums(sum, other);
    return 0;
  }
  const bool apart = named_apart(sum.label, other.label);
  const bool one_model = static_cast<uint32_t>(sum.label ^ other.label) == 0;
  if (apart && (sum.label & other.label & kBinding) && one_model) return kDiffers;
  sum.balance += other.balance;
  if (apart) return kCrossed;
  const bool after_alike = sum.previous && other.previous;
  return after_alike && (crossed(sum, other, 0) || crossed(sum, other, 32)) ? kCrossed : 0;
}

Ledger::Ledger(const Rounds& rounds, const std::vector<size_t>& members, bool whole)
    : own_(reinterpret_cast<Slot*>(rounds.seat(rounds.own()).ring)),
      bell_(&rounds.bell()),
      whole_(whole) {
  for (const size_t member : members) {
    tables_.push_back(reinterpret_cast<Slot*>(rounds.seat(member).ring));
  }
  if (std::count(tables_.begin(), tables_.end(), own_) != 1) {
    throw std::invalid_argument("this rank must be a member");
  }
}

Ledger Ledger::alone() {
  struct Memory {
    Bell bell;
    Slot table[kSlots];
  };
  const auto memory = std::make_shared<Memory>();
  Ledger ledger;
  ledger.memory_ = memory;
  ledger.own_ = memory->table;
  ledger.tables_ = {memory->table};
  ledger.bell_ = &memory->bell;
  return ledger;
}

int Ledger::post(const CallHashes& hashes) {
  // The key brackets the other fields, so that no reader mixes two calls.
  Slot& slot = own_[hashes.key % kSlots];
  slot.key.store(0, std::memory_order_relaxed);
  slot.required_hash.store(hashes.required_hash, std::memory_order_release);
  slot.optional_hash.store(hashes.optional_hash, std::memory_order_release);
  slot.balance.store(hashes.balance, std::memory_order_release);
  slot.label.store(hashes.label, std::memory_order_release);
  slot.previous.store(hashes.previous, std::memory_order_release);
  slot.key.store(hashes.key);

  CallHashes sum = hashes;
  size_t count = 1;
  const int findings = collect(sum, count);
  if (count < tables_.size() || (findings & kDiffers)) return findings;
  if (!whole_) {
    const bool first = shared(hashes.key).claimed.exchange(hashes.key) != hashes.key;
    return findings | (first ? kHostComplete : 0);
  }
  if (sum.balance) return kDiffers;
  agree(hashes.key, hashes.required_hash);
  return findings;
}

std::optional<CallHashes> Ledger::sum(uint64_t key) const {
  std::optional<CallHashes> sum = read(own_, key);
  size_t count = 1;
  if (!sum || (collect(*sum, count) & kDiffers) || count < tables_.size()) return std::nullopt;
  return sum;
}

std::vector<bool> Ledger::posted(uint64_t key) const {
  std::vector<bool> found;
  for (const Slot* table : tables_) found.push_back(read(table, key).has_value());
  return found;
}

// The required hash is part of the flag, because ranks may disagree on who the members are.
void Ledger::agree(uint64_t key, uint64_t required_hash) {
  shared(key).agreed.store(key ^ required_hash);
  ring(*bell_);
}

bool Ledger::agreed(uint64_t key, uint64_t required_hash) const {
  return shared(key).agreed.load() == (key ^ required_hash);
}

bool Ledger::wait_agreed(uint64_t key, uint64_t required_hash, double seconds) const {
  return wait_until(*bell_, after(seconds), [&] { return agreed(key, required_hash); });
}

int Ledger::collect(CallHashes& sum, size_t& count) const {
  int findings = 0;
  for (const Slot* table : tables_) {
    if (table == own_) continue;
    if (const auto other = read(table, sum.key)) {
      findings |= merge(sum, *other);
      ++count;
    }
  }
  return findings;
}

std::optional<CallHashes> Ledger::read(const Slot* table, uint64_t key) {
  const Slot& slot = table[key % kSlots];
  if (slot.key.load() != key) return std::nullopt;
  const CallHashes hashes{key,          slot.required_hash, slot.optional_hash,
                          slot.balance, slot.label,         slot.previous};
  if (slot.key.load() != key) return std::nullopt;
  return hashes;
}

}  // namespace commcheck::host
