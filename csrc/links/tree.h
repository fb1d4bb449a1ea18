#pragma once

#include <condition_variable>
#include <mutex>

#include "links/socket.h"
#include "links/summary.h"

namespace commcheck::links {

// One host's node in a tree of TCP links. In a round, summaries merge on the way up, and the root's
// comes down as the verdict. Any trouble closes all of this node's links for good, which its
// neighbours notice and do likewise. The root never decides once its links are closed.
//
// One thread makes the rounds. Any other may call `close`, `wait_closed` and the accessors.
class Tree {
 public:
  // Owns the sockets from now on. The root's parent is -1. A link counts as broken once the other
  // machine has acknowledged nothing for `patience` seconds; a slow process does not cause that.
  Tree(int parent, const std::vector<int>& children, double patience);
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;
  ~Tree();

  void post(uint64_t number, Summary own);
  // Returns whether the round is over: it has a verdict, or the links are closed.
  bool wait(double seconds);
  // The number and the frame of the latest verdict. They are final once the links are closed.
  std::pair<uint64_t, std::string> verdict() const;

  void close();
  bool closed() const;
  // Why the links are closed, if the trouble began on one of this node's.
  std::string failure() const;
  // Sleeps until the links are closed, and closes them if one breaks between two rounds.
  void wait_closed();

 private:
  struct Link {
    int socket;
    std::string in = {};
    std::string out = {};
    bool heard = false;  // in this round
  };

  bool is_parent(const Link& link) const { return has_parent_ && &link == &links_.back(); }
  void receive(Link& link);
  void send(Link& link, std::string_view frame);
  void decide(std::string frame);
  void advance();
  void probe(bool on);
  void shut(const std::string& failure);

  const bool has_parent_;
  std::vector<Link> links_;  // the parent's is the last
  std::vector<pollfd> polled_;
  mutable std::mutex mutex_;
  std::condition_variable round_over_;
  std::string failure_;
  bool closed_ = false;
  bool in_round_ = false;
  bool passed_on_ = false;
  bool probing_ = false;
  uint64_t number_ = 0;
  Summary summary_;
  std::pair<uint64_t, std::string> verdict_;
};

}  // namespace commcheck::links
