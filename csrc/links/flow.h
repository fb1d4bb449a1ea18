#pragma once

#include <sys/uio.h>

#include <deque>
#include <map>

#include "links/socket.h"

namespace commcheck::links {

// Moves payloads over sockets, and checksums each piece while it is in the cache. Bytes are passed
// on as they arrive. Nothing frames them: both ends of a socket list its hops in the same order.
class Flow {
 public:
  struct Hop {
    int origin;  // a socket, or -1 if this rank has the bytes
    std::vector<int> targets;
    std::vector<iovec> parts;
    size_t chunk_bytes;  // per digest
  };

  explicit Flow(std::vector<Hop> hops);
  Flow(const Flow&) = delete;
  Flow& operator=(const Flow&) = delete;

  // Works for about `seconds`. Returns whether all is moved. Throws std::system_error.
  bool pump(double seconds);
  std::vector<std::vector<uint32_t>> digests() const;

 private:
  struct Cursor {
    size_t done = 0;
    size_t part = 0;
    size_t offset = 0;
  };
  struct Payload {
    Hop hop;
    size_t size = 0;
    size_t present = 0;
    Cursor summed = {};
    std::vector<uint32_t> digests = {};
  };
  struct Job {
    Payload* payload;
    Cursor cursor;
  };
  using Queues = std::map<int, std::deque<Job>>;  // by socket

  static void advance(const Payload& payload, Cursor& cursor, size_t bytes);
  static void checksum(Payload& payload, size_t end);
  static bool move(int socket, Job& job, bool sending);
  bool serve(Queues& queues, bool sending);

  std::deque<Payload> payloads_;
  Queues sends_;
  Queues receives_;
  std::vector<pollfd> blocked_;
};

}  // namespace commcheck::links
