#include "host/stream.h"

#include <stdexcept>

#include "crc32c/crc32c.h"
#include "host/store_policy.h"

namespace commcheck::host {

// From here on, fetching the destination into the cache only to overwrite it is a loss.
constexpr size_t kBeyondCache = 8 << 20;

Stream::Stream(const Rounds& rounds, std::vector<Channel> channels)
    : rounds_(rounds), origin_(rounds.number() << 32), channels_(std::move(channels)) {
  for (Channel& channel : channels_) {
    if (channel.chunk_bytes == 0 || channel.chunk_bytes % kPieceBytes != 0) {
      throw std::invalid_argument("a chunk must be a whole number of pieces");
    }
    for (const Part& part : channel.parts) channel.size += part.size;
    channel.digests.assign((channel.size + channel.chunk_bytes - 1) / channel.chunk_bytes, 0);
  }
}

bool Stream::all_have_read(const Channel& channel, size_t piece) const {
  return std::all_of(channel.readers.begin(), channel.readers.end(), [&](size_t reader) {
    return passed(rounds_.seat(reader).consumed[channel.writer].load(), origin_, piece);
  });
}

bool Stream::ready(const Channel& channel) const {
  if (is_moved(channel)) return false;
  const size_t done = channel.pieces_done;
  if (channel.writer != rounds_.own()) {
    const Seat& seat = rounds_.seat(channel.writer);
    return (channel.label == 0 ||
            seat.consumed[channel.writer].load() == origin_ + channel.label) &&
           passed(seat.produced.load(), origin_, done);
  }
  if (in_ring_ != nullptr && in_ring_ != &channel) {
    return is_moved(*in_ring_) && all_have_read(*in_ring_, in_ring_->pieces_done - 1);
  }
  return done < kRingPieces || all_have_read(channel, done - kRingPieces);
}

void Stream::move_piece(Channel& channel) {
  const size_t offset = channel.pieces_done * kPieceBytes;
  const size_t size = std::min(kPieceBytes, channel.size - offset);
  char* piece = rounds_.seat(channel.writer).ring[channel.pieces_done % kRingPieces];
  uint32_t& digest = channel.digests[offset / channel.chunk_bytes];
  const bool writing = channel.writer == rounds_.own();
  const auto copy_out = channel.size >= kBeyondCache ? crc32c::copy_uncached : crc32c::copy;
  for (char* const end = piece + size; piece < end;) {
    Part& part = channel.parts[channel.next_part];
    const size_t count = std::min<size_t>(part.size, end - piece);
    digest = writing ? write_to_ring(digest, piece, part.data, count)
                     : copy_out(digest, part.data, piece, count);
    piece += count;
    part = {part.data + count, part.size - count};
    channel.next_part += part.size == 0;
  }
  Seat& mine = rounds_.seat(rounds_.own());
  (writing ? mine.produced : mine.consumed[channel.writer]).store(origin_ + ++channel.pieces_done);
  if (writing && in_ring_ != &channel) {
    in_ring_ = &channel;
    // A rank never reads its own ring, so that cursor is free to say what the ring now holds.
    if (channel.label != 0) mine.consumed[channel.writer].store(origin_ + channel.label);
  }
  ring(rounds_.bell());
}

bool Stream::finished() const { return std::all_of(channels_.begin(), channels_.end(), is_moved); }

void Stream::write_ahead() {
  for (Channel& channel : channels_) {
    if (channel.writer != rounds_.own()) continue;
    while (channel.pieces_done < kRingPieces && ready(channel)) {
      move_piece(channel);
      if (rounds_.settled()) return;
    }
  }
}

bool Stream::pump(double seconds) {
  const auto any_ready = [this] {
    return std::any_of(channels_.begin(), channels_.end(),
                       [this](const Channel& channel) { return ready(channel); });
  };
  const auto step = [this] {
    bool moved = false;
    for (Channel& channel : channels_) {
      if (!ready(channel)) continue;
      move_piece(channel);
      moved = true;
    }
    return moved;
  };
  return pump_until(rounds_, seconds, [this] { return finished(); }, any_ready, step);
}

uint64_t fingerprint(size_t sender, size_t first_receiver, const std::vector<uint32_t>& digests) {
  // SplitMix64's finalizer. It is one-to-one, so one changed digest always changes the result.
  const auto mix = [](uint64_t word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    return word ^ word >> 31;
  };
  constexpr uint64_t kStep = 0x9E3779B97F4A7C15;
  uint64_t state = mix(kStep + (uint64_t{sender} << 32 | first_receiver));
  for (const uint32_t digest : digests) state = mix(state + kStep + digest);
  return state;
}

}  // namespace commcheck::host
