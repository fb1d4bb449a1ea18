#pragma once

#include <vector>

#include "host/round.h"

namespace commcheck::host {

// Whether a cursor counts from `origin` and has passed a piece. Its round wraps at 2^32.
inline bool passed(uint64_t cursor, uint64_t origin, size_t piece) {
  return cursor - origin > piece && cursor - origin <= UINT32_MAX;
}

// Takes steps for about `seconds`, or until the rounds are closed. `step` returns whether it found
// work, and `ready` whether it would.
template <typename Finished, typename Ready, typename Step>
bool pump_until(const Rounds& rounds, double seconds, Finished finished, Ready ready, Step step) {
  const auto deadline = after(seconds);
  const auto wakes = [&] { return ready() || rounds.closed(); };
  while (!finished()) {
    const bool moved = step();
    if (finished()) break;
    if (Clock::now() >= deadline || (!moved && rounds.closed())) return false;
    if (!moved && (rounds.crowded() || !spin_until(wakes))) {
      wait_until(rounds.bell(), deadline, wakes);
    }
  }
  return true;
}

// Moves payloads between the ranks of one host through their rings, checksumming as it copies. A
// rank writes its payloads in turn, each for any number of readers, and reads at most one from each
// other rank. A round must lie between two streams.
class Stream {
 public:
  struct Part {
    char* data;
    size_t size;
  };

  // One payload: its parts, end to end.
  struct Channel {
    size_t writer;
    std::vector<size_t> readers;  // only the writer needs them
    size_t label;                 // tells a writer's channels apart; 0 if it has only one
    std::vector<Part> parts;
    size_t chunk_bytes;  // bytes per digest, a multiple of kPieceBytes
    size_t size = 0;
    size_t pieces_done = 0;
    size_t next_part = 0;  // parts are used up from the front
    std::vector<uint32_t> digests = {};
  };

  Stream(const Rounds& rounds, std::vector<Channel> channels);

  // Works for about `seconds`, or until the rounds are closed. Returns whether all is moved.
  bool pump(double seconds);
  bool finished() const;
  // Begins to write while the round before the stream is open. The last stream's readers are done,
  // and nobody reads this one unless that round agrees.
  void write_ahead();
  const std::vector<Channel>& channels() const { return channels_; }

 private:
  static bool is_moved(const Channel& c) { return c.pieces_done * kPieceBytes >= c.size; }
  bool all_have_read(const Channel& channel, size_t piece) const;
  bool ready(const Channel& channel) const;
  void move_piece(Channel& channel);

  const Rounds& rounds_;
  const uint64_t origin_;
  std::vector<Channel> channels_;
  const Channel* in_ring_ = nullptr;  // the channel that this rank has last written to
};

// Stands for the digests of one move in the sum that confirms a transfer.
uint64_t fingerprint(size_t sender, size_t first_receiver, const std::vector<uint32_t>& digests);

}  // namespace commcheck::host
