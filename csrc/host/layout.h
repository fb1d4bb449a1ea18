// What the ranks of one host share. All zeros is the valid initial state, so no rank has to set
// it up before the others look. Any change here calls for a new PROTOCOL in _rounds/bootstrap.py.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace commcheck::host {

constexpr size_t kMaxSeats = 512;
constexpr size_t kRecordBytes = 20 << 10;
constexpr size_t kNoteBytes = 32 << 10;
constexpr size_t kPieceBytes = 32 << 10;
constexpr size_t kRingPieces = 32;
// Two cache lines, because processors fetch lines in pairs.
constexpr size_t kApart = 128;

static_assert(std::atomic<uint64_t>::is_always_lock_free);

struct Bell {
  std::atomic<uint32_t> rings;
  std::atomic<uint32_t> sleepers;
};

struct Header {
  // Arrivals over all rounds, with kClosed on top. One word decides both going on and giving up.
  alignas(kApart) std::atomic<uint64_t> arrivals;
  alignas(kApart) Bell bell;
  alignas(kApart) std::atomic<uint64_t> token;
  std::atomic<uint32_t> attached;
  std::atomic<uint32_t> reporter;  // 1 + the seat whose report stands
  std::atomic<uint64_t> claims[2];
  alignas(kApart) std::atomic<uint64_t> board_round;
  uint64_t board_size;
};

constexpr uint64_t kClosed = uint64_t{1} << 63;

struct alignas(kApart) RecordSlot {
  uint32_t crc;  // of the rest, seeded with the round and the seat
  uint16_t sizes[3];
  char text[kRecordBytes - 10];
};

struct Note {
  std::atomic<uint32_t> size;
  char text[kNoteBytes - 4];
};

// How far a rank has come in an all-reduce.
struct Stages {
  std::atomic<uint64_t> sent, folded, collected;
};

// Only a seat's own rank writes to it.
struct Seat {
  alignas(kApart) std::atomic<uint64_t> arrived;  // the last round that counted this rank
  // A rank is at most one round ahead of the slowest reader.
  RecordSlot records[2];
  Note exit_reason;
  Note report;
  // Cursors are (round << 32) + pieces, so that they never need a reset.
  alignas(kApart) std::atomic<uint64_t> produced;
  alignas(kApart) std::atomic<uint64_t> consumed[kMaxSeats];
  alignas(kApart) Stages stages;
  alignas(4096) char ring[kRingPieces][kPieceBytes];
};

}  // namespace commcheck::host
