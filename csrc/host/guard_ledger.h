// Where the ranks of one host compare their plain collectives. Nobody waits to post.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "host/round.h"

namespace commcheck::host {

// The hashes of one call. They only raise suspicion: the verdict comes from the full records.
//
// An even `required_hash` marks the signed sums of a reduction. Then `label` is a residual and
// `previous` its tolerance, both as the bits of doubles, and `balance` says whether the residual of
// the ranks merged so far is out of tolerance. With no tolerance, the residual is an integer.
struct CallHashes {
  uint64_t key;            // the sequence of calls, and the position in it
  uint64_t required_hash;  // equal on all ranks
  uint64_t optional_hash;  // equal on all ranks that have one
  uint64_t balance;        // what is sent less what is expected; all ranks' add up to zero
  uint64_t label;          // two 32-bit hashes of the source text
  uint64_t previous;       // the label of the call before, if that was alike
};

// In a named label, the upper hash is of what the call carries. In a binding one the lower is of
// its model, and ranks with one model must carry the same. See _guard/model/label.py.
constexpr uint64_t kNamed = uint64_t{1} << 63, kBinding = uint64_t{1} << 62;

enum Finding : int { kDiffers = 1, kCrossed = 2, kHostComplete = 4 };

// Adds `other` to `sum`, and returns the findings.
int merge(CallHashes& sum, const CallHashes& other);

// The hashes of the members of one group that share this host. They lie in the rings of a segment
// that streams nothing. Hashes overwritten before they are read go uncompared.
class Ledger {
 public:
  // `members` are positions in `rounds`, this rank's among them. `whole` says that the group has no
  // others.
  Ledger(const Rounds& rounds, const std::vector<size_t>& members, bool whole);

  // Of the ranks that post a call, exactly one gets kHostComplete, unless the ledger is whole.
  int post(const CallHashes& hashes);
  // The merged hashes, if all are there and alike.
  std::optional<CallHashes> sum(uint64_t key) const;
  // For each member, whether its hashes are there.
  std::vector<bool> posted(uint64_t key) const;

  // Records that all ranks of the group have posted a call, and alike.
  void agree(uint64_t key, uint64_t required_hash);
  bool agreed(uint64_t key, uint64_t required_hash) const;
  bool wait_agreed(uint64_t key, uint64_t required_hash, double seconds) const;

  // For a rank that shares memory with nobody.
  static Ledger alone();

 private:
  struct Slot {
    std::atomic<uint64_t> key, required_hash, optional_hash, balance, label, previous;
    // Only the first member's are used, and any member writes them.
    std::atomic<uint64_t> claimed, agreed;
  };
  static constexpr size_t kSlots = sizeof(Seat::ring) / sizeof(Slot);

  Ledger() = default;
  Slot& shared(uint64_t key) const { return tables_.front()[key % kSlots]; }
  // Merges the others' hashes into `sum`, and counts them.
  int collect(CallHashes& sum, size_t& count) const;
  static std::optional<CallHashes> read(const Slot* table, uint64_t key);

  std::shared_ptr<void> memory_;  // unless the segment has it
  std::vector<Slot*> tables_;
  Slot* own_ = nullptr;
  Bell* bell_ = nullptr;
  bool whole_ = false;
};

}  // namespace commcheck::host
