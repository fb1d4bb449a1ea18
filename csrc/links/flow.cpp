#include "links/flow.h"

#include <system_error>

#include "crc32c/crc32c.h"

namespace commcheck::links {
namespace {

// For one system call. A piece that has arrived is checksummed while it is still in the cache.
constexpr size_t kSendBytes = 1 << 20, kReceiveBytes = 256 << 10;
constexpr size_t kPieceParts = 64;

}  // namespace

Flow::Flow(std::vector<Hop> hops) {
  for (Hop& hop : hops) {
    if (hop.chunk_bytes == 0) throw std::invalid_argument("a chunk cannot be empty");
    Payload& payload = payloads_.emplace_back(Payload{std::move(hop)});
    for (const iovec& part : payload.hop.parts) payload.size += part.iov_len;
    if (payload.size == 0) continue;
    if (payload.hop.origin >= 0) {
      receives_[payload.hop.origin].push_back({&payload, {}});
    } else {
      payload.present = payload.size;
    }
    for (const int target : payload.hop.targets) sends_[target].push_back({&payload, {}});
  }
}

void Flow::advance(const Payload& payload, Cursor& cursor, size_t bytes) {
  const auto& parts = payload.hop.parts;
  cursor.done += bytes;
  cursor.offset += bytes;
  while (cursor.part < parts.size() && cursor.offset >= parts[cursor.part].iov_len) {
    cursor.offset -= parts[cursor.part++].iov_len;
  }
}

void Flow::checksum(Payload& payload, size_t end) {
  Cursor& at = payload.summed;
  const size_t chunk = payload.hop.chunk_bytes;
  while (at.done < end) {
    const iovec& part = payload.hop.parts[at.part];
    const size_t size =
        std::min({end - at.done, part.iov_len - at.offset, chunk - at.done % chunk});
    payload.digests.resize(at.done / chunk + 1);
    uint32_t& digest = payload.digests.back();
    digest = crc32c::extend(digest, static_cast<char*>(part.iov_base) + at.offset, size);
    advance(payload, at, size);
  }
}

// Returns whether the socket took or gave a piece.
bool Flow::move(int socket, Job& job, bool sending) {
  Payload& payload = *job.payload;
  size_t room = sending ? std::min(kSendBytes, payload.present - job.cursor.done)
                        : std::min(kReceiveBytes, payload.size - job.cursor.done);
  iovec piece[kPieceParts];
  msghdr message = {};
  message.msg_iov = piece;
  size_t count = 0;
  for (size_t i = job.cursor.part, skip = job.cursor.offset; room && count < kPieceParts; ++i) {
    const iovec& part = payload.hop.parts[i];
    const size_t size = std::min(room, part.iov_len - skip);
    if (size) piece[count++] = {static_cast<char*>(part.iov_base) + skip, size};
    room -= size;
    skip = 0;
  }
  message.msg_iovlen = count;
  const ssize_t moved =
      sending ? sendmsg(socket, &message, kSendFlags) : recvmsg(socket, &message, MSG_DONTWAIT);
  if (moved < 0 && would_block()) return false;
  if (moved <= 0) throw std::system_error(moved ? errno : ECONNRESET, std::generic_category());
  advance(payload, job.cursor, moved);
  if (!sending) payload.present = job.cursor.done;
  checksum(payload, job.cursor.done);
  return true;
}

bool Flow::serve(Queues& queues, bool sending) {
  bool moved = false;
  for (auto each = queues.begin(); each != queues.end();) {
    auto& [socket, jobs] = *each;
    Job& job = jobs.front();
    if (!sending || job.cursor.done < job.payload->present) {
      if (move(socket, job, sending)) {
        moved = true;
      } else {
        blocked_.push_back({socket, static_cast<short>(sending ? POLLOUT : POLLIN), 0});
      }
    }
    if (job.cursor.done == job.payload->size) jobs.pop_front();
    each = jobs.empty() ? queues.erase(each) : std::next(each);
  }
  return moved;
}

bool Flow::pump(double seconds) {
  const auto deadline = host::after(seconds);
  while (true) {
    blocked_.clear();
    const bool sent = serve(sends_, true);
    const bool received = serve(receives_, false);
    if (sends_.empty() && receives_.empty()) break;
    if (Clock::now() >= deadline || !(sent || received || wait_for(blocked_, deadline))) {
      return false;
    }
  }
  for (Payload& payload : payloads_) checksum(payload, payload.size);
  return true;
}

std::vector<std::vector<uint32_t>> Flow::digests() const {
  std::vector<std::vector<uint32_t>> rows;
  for (const Payload& payload : payloads_) rows.push_back(payload.digests);
  return rows;
}

}  // namespace commcheck::links
