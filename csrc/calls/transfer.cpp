#include "calls/transfer.h"

#include <cstring>

namespace commcheck::calls {
namespace {

using host::Stream;

std::vector<size_t> others(const host::Rounds& rounds) {
  std::vector<size_t> members;
  members.reserve(rounds.size() - 1);
  for (size_t member = 0; member < rounds.size(); ++member) {
    if (member != rounds.own()) members.push_back(member);
  }
  return members;
}

// The channels are in the order of the plan's moves, and `first_receiver` is that of each move.
void transfer(Call& call, const char* collective, long root, size_t first_receiver,
              std::vector<Stream::Channel> channels) {
  Stream stream(call.host(), std::move(channels));
  stream.write_ahead();
  call.await();
  if (!stream.finished()) call.move([&](double seconds) { return stream.pump(seconds); });

  // As _transport/confirmation.py.
  uint64_t balance = 0;
  for (const Stream::Channel& channel : stream.channels()) {
    const uint64_t print = host::fingerprint(channel.writer, first_receiver, channel.digests);
    balance += channel.writer == call.host().own() ? print * channel.readers.size() : -print;
  }
  if (adds_up_to_zero(call, balance)) return;
  py::list rows;
  for (const Stream::Channel& channel : stream.channels()) {
    rows.append(as_list(channel.digests));
  }
  call.hand_over("explain_damage", collective, root, stream.channels()[0].size, rows);
}

}  // namespace

size_t chunk_bytes(size_t size, size_t width) {
  const size_t chunks = std::clamp<size_t>(8192 / width, 1, 256);
  size_t chunk = 64 << 10;
  while (chunk <= (size - 1) / chunks) chunk *= 2;
  return chunk;
}

py::list as_list(const std::vector<uint32_t>& digests) {
  py::list row;
  for (const uint32_t digest : digests) row.append(digest);
  return row;
}

bool adds_up_to_zero(Call& call, uint64_t balance) {
  call.post_step(kConfirm, kTotal, {reinterpret_cast<const char*>(&balance), sizeof balance});
  uint64_t total = 0;
  for (const std::string_view payload : call.await()) {
    uint64_t each = 0;
    payload.copy(reinterpret_cast<char*>(&each), sizeof each);
    total += each;
  }
  return total == 0;
}

void stream_from_root(Call& call, long root, char* data, size_t size) {
  const size_t writer = root;
  std::vector<Stream::Channel> channels(1);
  channels[0] = {writer, {}, 0, {{data, size}}, chunk_bytes(size, 1)};
  if (writer == call.host().own()) channels[0].readers = others(call.host());
  transfer(call, "broadcast", root, 0, std::move(channels));
}

void stream_to_root(Call& call, long root, char* data, const std::vector<char*>& slots,
                    size_t size) {
  const host::Rounds& rounds = call.host();
  const size_t chunk = chunk_bytes(size, rounds.size());
  const size_t first_receiver = std::max(root, 0L);
  std::vector<Stream::Channel> channels;
  if (slots.empty()) channels.push_back({rounds.own(), {first_receiver}, 0, {{data, size}}, chunk});
  for (size_t sender = 0; sender < slots.size(); ++sender) {
    if (sender != rounds.own()) {
      channels.push_back({sender, {}, 0, {{slots[sender], size}}, chunk});
    } else if (root == Call::kNoRoot) {
      channels.push_back({sender, others(rounds), 0, {{data, size}}, chunk});
    }
  }
  transfer(call, "gather", root, first_receiver, std::move(channels));
}

}  // namespace commcheck::calls
