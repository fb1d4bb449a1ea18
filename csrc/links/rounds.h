#pragma once

#include "host/round.h"
#include "links/tree.h"

namespace commcheck::links {

// One rank's part in the rounds between hosts. The ranks of a host meet in their segment, their
// leader takes the summary through the tree, and it publishes the verdict if all ranks agree.
//
// One thread makes the rounds. Any other may call `latest`.
class Rounds {
 public:
  // `host` is null for a rank that is alone on its host, and `tree` for all but leaders. `local`
  // has the group ranks of the host.
  Rounds(host::Rounds* host, Tree* tree, std::vector<uint32_t> local);

  host::Rounds* host() const { return host_; }
  // A rank that has `failed` agrees with nobody.
  void post(uint64_t number, const host::Record& record, int64_t source, bool failed);
  // Returns whether this rank has nothing more to wait for, in the segment or on the links.
  bool wait(double seconds);
  // This round's verdict, or null unless it has come and all ranks agree.
  const Summary* verdict() const { return latest_.first == number_ ? &latest_.second : nullptr; }
  // The last such verdict, and its round.
  std::pair<uint64_t, Summary> latest() const;

 private:
  enum Stage { kOnHost, kInTree, kOver };

  void add_host_records();
  bool accept(std::string_view frame);

  host::Rounds* const host_;
  Tree* const tree_;
  const std::vector<uint32_t> local_;
  uint64_t number_ = 0;
  Stage stage_ = kOver;
  Summary own_;
  mutable std::mutex mutex_;
  std::pair<uint64_t, Summary> latest_;
};

}  // namespace commcheck::links
