#pragma once

#include "host/stream.h"
#include "reduce/reduce.h"

namespace commcheck::host {

// Reduces an array in place over the ranks of one host, in stages that stay in the cache. Each rank
// owns a piece of each stage. It sends the other pieces to their owners, folds its own in the order
// of the ranks, and collects the other owners' results. A stage has a slot in each rank's ring,
// where that rank's result lies between the pieces that it sends. As with a stream, a round must
// lie between two uses of the rings.
class AllReduce {
 public:
  static constexpr size_t kStageBytes = 64 << 10;

  // `chunk_bytes` of the array, a multiple of kStageBytes, have one digest for each link. `backup`
  // is null, or has room for the array.
  AllReduce(const Rounds& rounds, const reduce::Kernel& kernel, char* data, size_t size,
            size_t chunk_bytes, char* backup);

  // As those of a stream. Only `pump` changes the array.
  void write_ahead() { send(); }
  bool pump(double seconds);
  // Puts the input back, from the backup.
  void undo();

  // Of all that went one way between this rank and another: inputs and results.
  std::vector<uint32_t> sent_to(size_t member) const { return digests(member, own_, kSent); }
  std::vector<uint32_t> received_from(size_t member) const {
    return digests(member, member, kReceived);
  }

 private:
  enum Crc { kSent, kReceived, kResult, kCrcs };
  struct Piece {
    size_t offset, size;  // within the stage
  };

  size_t stage_size(size_t stage) const {
    return std::min(kStageBytes, size_ - stage * kStageBytes);
  }
  Piece piece(size_t stage, size_t owner) const;
  char* slot(size_t member, size_t stage) const;
  uint32_t& crc(Crc which, size_t member, size_t stage);
  std::vector<uint32_t> digests(size_t member, size_t owner, Crc inputs) const;

  using Cursor = std::atomic<uint64_t> Stages::*;
  bool others_passed(Cursor cursor, size_t stage) const;
  void advance(Cursor cursor, size_t& done);
  bool can_send() const;
  bool can_fold() const { return folded_ < sent_ && others_passed(&Stages::sent, folded_); }
  bool can_collect() const {
    return collected_ < folded_ && others_passed(&Stages::folded, collected_);
  }
  void send();
  void fold();
  void collect();

  const Rounds& rounds_;
  const reduce::Kernel kernel_;
  char* const data_;
  char* const backup_;
  const size_t size_, chunk_bytes_, own_, stages_;
  const uint64_t origin_;
  size_t sent_ = 0, folded_ = 0, collected_ = 0;
  std::vector<uint32_t> crcs_;  // by chunk, member and Crc
  std::vector<reduce::Source> sources_;
};

}  // namespace commcheck::host
