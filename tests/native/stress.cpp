// Threads stand for ranks, so that the sanitizers see all sides of a segment and of a link.
// Linked with --wrap=mmap,--wrap=munmap: ThreadSanitizer tells memory apart by its address, so
// every "rank" must get the same mapping.
#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "crc32c/crc32c.h"
#include "host/all_reduce.h"
#include "host/store_policy.h"
#include "links/flow.h"
#include "links/rounds.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

using namespace commcheck;
using namespace commcheck::host;

namespace {

constexpr size_t kRanks = 3;
constexpr size_t kBoardBytes = 256;
void* mapping = nullptr;
size_t mapped_bytes = 0;
int mappers = 0;

std::vector<std::unique_ptr<Rounds>> new_host(size_t board_bytes = kBoardBytes) {
  std::vector<size_t> seats(kRanks);
  std::iota(seats.begin(), seats.end(), 0);
  const std::string name = "/commcheck-stress-" + std::to_string(getpid());
  std::vector<std::unique_ptr<Rounds>> ranks;
  for (size_t seat : seats) {
    auto segment = std::make_shared<Segment>(name, kRanks, seat, board_bytes);
    ranks.push_back(std::make_unique<Rounds>(segment, seats));
  }
  return ranks;
}

template <typename Body>
void on_each_rank(Body body) {
  const auto ranks = new_host();
  std::vector<std::thread> threads;
  for (const auto& rounds : ranks) threads.emplace_back(body, std::ref(*rounds));
  for (auto& thread : threads) thread.join();
}

std::string noise(size_t seed, size_t size) {
  std::string data(size, 0);
  for (size_t at = 0; at < size; at += 61) data[at] = static_cast<char>(seed * 31 + at % 251);
  return data;
}

void post(Rounds& rounds) {
  const size_t number = rounds.number() + 1;
  rounds.post({"signature", noise(number + rounds.own(), number * 37 % 4097), "site"});
}

void await(Rounds& rounds) {
  const size_t number = rounds.number();
  CHECK(rounds.wait(100));
  RecordSlot copy;
  for (size_t member = 0; member < kRanks; ++member) {
    const auto record = rounds.read(member, copy);
    CHECK(record && record->payload == noise(number + member, number * 37 % 4097));
  }
}

void meet(Rounds& rounds) {
  post(rounds);
  await(rounds);
}

void rounds_and_verdicts(Rounds& rounds) {
  for (size_t turn = 0; turn < 500; ++turn) {
    meet(rounds);
    if (rounds.own() == 0) rounds.publish(noise(turn, turn % kBoardBytes));
    CHECK(rounds.wait_published(100) && rounds.published() == noise(turn, turn % kBoardBytes));
  }
}

void streams(Rounds& rounds) {
  std::mt19937 shared_dice(1), own_dice(rounds.own());
  for (size_t turn = 0; turn < 12; ++turn) {
    std::vector<std::string> sent, held;
    for (size_t sender = 0; sender < kRanks; ++sender) {
      const size_t size = turn == 0 && sender == 0 ? 9 << 20 : shared_dice() % (64 << turn % 6 * 3);
      sent.push_back(noise(turn + sender, size));
      held.push_back(sender == rounds.own() ? sent.back() : std::string(size, '?'));
    }
    std::vector<Stream::Channel> channels;
    const size_t own = rounds.own();
    const std::vector<size_t> readers{(own + 1) % kRanks, (own + 2) % kRanks};
    for (size_t sender = 0; sender < kRanks; ++sender) {
      char* data = held[sender].data();
      const size_t size = held[sender].size(), cut = own_dice() % (size + 1);
      channels.push_back({sender,
                          readers,
                          0,
                          {{data, cut}, {data, 0}, {data + cut, size - cut}},
                          2 * kPieceBytes});
    }
    meet(rounds);  // as the one that confirms the last stream
    post(rounds);
    Stream stream(rounds, channels);
    if (own_dice() % 2) stream.write_ahead();
    await(rounds);
    CHECK(stream.pump(100) && held == sent);
    for (const auto& channel : stream.channels()) {
      for (size_t chunk = 0; chunk < channel.digests.size(); ++chunk) {
        const auto bytes =
            sent[channel.writer].substr(chunk * channel.chunk_bytes, channel.chunk_bytes);
        CHECK(channel.digests[chunk] == crc32c::extend(0, bytes.data(), bytes.size()));
      }
    }
  }
}

// An all-to-all: each ring serves one reader after the other.
void streams_in_turn(Rounds& rounds) {
  for (size_t turn = 0; turn < 24; ++turn) {
    const auto payload = [&](size_t from, size_t to) {
      return noise(turn + from * kRanks + to,
                   (turn + from + 2 * to) % 4 * (turn % 2 ? 7 : 500'001));
    };
    const size_t own = rounds.own();
    std::string sent[kRanks], held[kRanks];
    std::vector<Stream::Channel> channels;
    for (size_t peer : {(own + 1) % kRanks, (own + 2) % kRanks}) {
      auto& out = sent[peer] = payload(own, peer);
      auto& in = held[peer] = std::string(payload(peer, own).size(), '?');
      channels.push_back({own, {peer}, peer + 1, {{out.data(), out.size()}}, kPieceBytes});
      channels.push_back({peer, {}, own + 1, {{in.data(), in.size()}}, kPieceBytes});
    }
    meet(rounds);
    CHECK(Stream(rounds, channels).pump(100));
    for (size_t peer = 0; peer < kRanks; ++peer)
      CHECK(peer == own || held[peer] == payload(peer, own));
  }
}

// In place, between streams that use the same rings, and with pauses at any point.
void all_reduces(Rounds& rounds) {
  std::mt19937 shared_dice(3), own_dice(rounds.own());
  const auto kernel = reduce::find_kernel("uint8", "sum").value();
  const size_t own = rounds.own();
  for (size_t turn = 0; turn < 24; ++turn) {
    const size_t size = 1 + shared_dice() % (100 << turn % 6 * 3);
    std::string sum(size, 0);
    for (size_t member = 0; member < kRanks; ++member) {
      const std::string each = noise(turn + member, size);
      for (size_t at = 0; at < size; at += 61) sum[at] = static_cast<char>(sum[at] + each[at]);
    }
    std::string data = noise(turn + own, size), backup(size, '?');
    post(rounds);
    AllReduce stages(rounds, kernel, data.data(), size, 2 * AllReduce::kStageBytes, backup.data());
    if (own_dice() % 2) stages.write_ahead();
    await(rounds);
    while (!stages.pump(own_dice() % 2 * 0.001)) {
    }
    CHECK(data == sum);

    const size_t next = (own + 1) % kRanks, previous = (own + kRanks - 1) % kRanks;
    const auto print = [](const auto& row) { return std::to_string(fingerprint(0, 0, row)); };
    rounds.post({"confirm", print(stages.sent_to(next)), ""});
    RecordSlot copy;
    CHECK(rounds.wait(100));
    CHECK(rounds.read(previous, copy).value().payload == print(stages.received_from(previous)));
    stages.undo();
    CHECK(data == noise(turn + own, size));

    Stream stream(rounds, {{0, {1, 2}, 0, {{data.data(), size}}, kPieceBytes}});
    CHECK(stream.pump(100) && data == noise(turn, size));
    meet(rounds);
  }
}

// However arrivals and giving up interleave, all ranks stop at one round and with one report.
void giving_up() {
  for (size_t trial = 0; trial < 60; ++trial) {
    uint64_t stopped_at[kRanks];
    std::string reports[kRanks];
    std::atomic<int> claims{0};
    on_each_rank([&](Rounds& rounds) {
      do {
        rounds.post({"s", "", ""});
      } while (rounds.wait(rounds.number() > trial ? 0 : 100) || !rounds.give_up());
      stopped_at[rounds.own()] = rounds.number();
      claims += rounds.claim(1, 1);
      rounds.set_exit_reason("bye");
      rounds.propose_report(std::to_string(rounds.own()));
      reports[rounds.own()] = rounds.report();
      CHECK(rounds.exit_reason((rounds.own() + 1) % kRanks).size() <= 3);
    });
    for (size_t rank = 0; rank < kRanks; ++rank) {
      CHECK(stopped_at[rank] == stopped_at[0] && reports[rank] == reports[0] && claims == 1);
    }
  }
}

// Whatever is in the segment, reading it stays within bounds and accepts no record.
void garbage() {
  const auto ranks = new_host();
  Rounds& rounds = *ranks[0];
  std::mt19937 dice(2);
  const auto scribble = [&](void* start, size_t size) {
    const unsigned mask = dice() % 2 ? 0xff : 0x03;
    for (size_t at = 0; at < size; ++at) static_cast<unsigned char*>(start)[at] = dice() & mask;
  };
  RecordSlot copy;
  for (size_t trial = 0; trial < 3000; ++trial) {
    rounds.post({"s", "p", ""});
    Seat& seat = rounds.seat(1);
    for (RecordSlot& slot : seat.records) scribble(&slot, 64);
    scribble(&seat.exit_reason, 4);
    scribble(&seat.report, 4);
    auto& header = *static_cast<Header*>(mapping);
    scribble(&header.board_size, 8);
    header.board_round = rounds.number();
    header.reporter = dice() % 8;
    CHECK(!rounds.read(1, copy) && rounds.published().size() <= kBoardBytes);
    CHECK(rounds.exit_reason(1).size() < kNoteBytes && rounds.report().size() < kNoteBytes);
  }
}

// How many of `waits` yield, if every `period`-th yield loses the core.
int yields_of(YieldPolicy& policy, int waits, int period) {
  int yields = 0;
  while (waits-- > 0) {
    if (policy.next_wait_yields() && ++yields % period == 0) policy.lost_the_core();
  }
  return yields;
}

// A busy neighbour soon stops the yielding, but not for good, and a rare hiccup hardly does.
void yielding() {
  for (int period : {1, 2, 10}) {
    YieldPolicy policy;
    CHECK(yields_of(policy, 10'000, period) / period <= 15);
    CHECK(yields_of(policy, 10'000, INT_MAX) >= 10'000 - 1024);
    CHECK(yields_of(policy, 10'000, 1000) >= 9'900);
  }
}

// The policy follows the cheaper way as ranks move. Neither a preempted write sways it, nor the
// slow first pass over the ring after a change.
void choosing_stores() {
  StorePolicy policy;
  std::vector<bool> left_uncached(kRingPieces);
  for (double cached : {0.18, 0.04, 0.18, 0.06}) {
    int past_the_cache = 0;
    for (int write = 0; write < 64'000; ++write) {
      const bool uncached = policy.uncached();
      const bool changed = left_uncached[write % kRingPieces] != uncached;
      left_uncached[write % kRingPieces] = uncached;
      policy.note(changed || write % 97 == 0 ? 100 : uncached ? 0.055 : cached);
      past_the_cache += uncached;
    }
    CHECK(cached > 0.1 ? past_the_cache > 58'000 : past_the_cache < 6'000);
  }
}

// Its buffers are smaller than a frame, so that sends and receives are partial.
std::array<int, 2> new_link() {
  std::array<int, 2> ends;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const int bytes = 4096;
  for (const int end : ends) setsockopt(end, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
  return ends;
}

// Ranks 0-2 share a host. Rank 0 is the parent of ranks 3 and 4, and rank 4 that of rank 5. Other
// threads read the latest verdict, as the watcher does, and close one node's links in some round.
void rounds_on_links(size_t seed) {
  constexpr size_t kAll = 6;
  const auto host = new_host(128 << 10);
  const auto left = new_link(), right = new_link(), below = new_link();
  links::Tree trees[] = {{-1, {left[0], right[0]}, 100},
                         {left[1], {}, 100},
                         {right[1], {below[0]}, 100},
                         {below[1], {}, 100}};
  links::Rounds ranks[kAll] = {{host[0].get(), &trees[0], {0, 1, 2}},
                               {host[1].get(), nullptr, {0, 1, 2}},
                               {host[2].get(), nullptr, {0, 1, 2}},
                               {nullptr, &trees[1], {3}},
                               {nullptr, &trees[2], {4}},
                               {nullptr, &trees[3], {5}}};
  const auto payload = [](uint64_t number, size_t rank) {
    return noise(number + rank, (number + rank) * 3701 % 16385);
  };
  const auto check = [&](uint64_t number, const links::Summary& verdict) {
    CHECK(verdict.payloads.size() == (number % 2 ? kAll : 1));
    for (const auto& [rank, bytes] : verdict.payloads) CHECK(bytes == payload(number, rank));
  };
  const uint64_t healthy = 1 + seed % 9;
  uint64_t last[kAll];
  std::vector<std::thread> threads;
  for (size_t rank = 0; rank < kAll; ++rank) {
    threads.emplace_back([&, rank] {
      for (uint64_t number = 1;; ++number) {
        const int64_t source = number % 2 ? links::kEverybody : number / 2 % kAll;
        ranks[rank].post(number, {"signature", payload(number, rank), "site"}, source, false);
        while (!ranks[rank].wait(0.002) && !(rank < kRanks && host[rank]->closed())) {
        }
        if (!ranks[rank].verdict()) {
          last[rank] = number - 1;
          return rank < kRanks ? host[rank]->close() : void();
        }
        check(number, *ranks[rank].verdict());
      }
    });
  }
  for (links::Tree& tree : trees) threads.emplace_back([&] { tree.wait_closed(); });
  for (const links::Rounds& rounds : ranks) {
    for (uint64_t seen = 0; seen < healthy; std::this_thread::yield()) {
      const auto [number, verdict] = rounds.latest();
      if ((seen = number)) check(number, verdict);
    }
  }
  trees[seed % std::size(trees)].close();
  for (auto& thread : threads) thread.join();
  const auto [least, most] = std::minmax_element(last, last + kAll);
  CHECK(*least >= healthy && *most - *least <= 1);
}

// An all-gather round a ring, in which each rank cuts its memory in other places.
void flows(size_t seed) {
  const std::array<int, 2> ring[kRanks] = {new_link(), new_link(), new_link()};
  const auto sent = [&](size_t sender) {
    return noise(seed + sender, (seed + sender) % 4 * 70'001);
  };
  std::vector<std::vector<uint32_t>> digests[kRanks];
  std::vector<std::thread> threads;
  for (size_t rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank] {
      std::mt19937 dice(seed + rank);
      std::string held[kRanks];
      std::vector<links::Flow::Hop> hops;
      for (size_t back = 0; back < kRanks; ++back) {
        const size_t sender = (rank + kRanks - back) % kRanks, size = sent(sender).size();
        held[sender] = back ? std::string(size, '?') : sent(sender);
        links::Flow::Hop hop{back ? ring[rank][0] : -1, {}, {}, 64 << 10};
        if (back + 1 < kRanks) hop.targets = {ring[(rank + 1) % kRanks][1]};
        for (size_t at = 0, cut; at < size; at += cut) {
          cut = std::min<size_t>(size - at, dice() % 3 * (dice() % 2000));
          hop.parts.push_back({&held[sender][at], cut});
        }
        hops.push_back(hop);
      }
      links::Flow flow(hops);
      while (!flow.pump(0.001)) {
      }
      for (size_t sender = 0; sender < kRanks; ++sender) {
        CHECK(held[sender] == sent(sender));
        digests[rank].push_back(flow.digests()[(rank + kRanks - sender) % kRanks]);
      }
    });
  }
  for (auto& thread : threads) thread.join();
  CHECK(digests[0] == digests[1] && digests[0] == digests[2]);
  for (const auto& ends : ring) close(ends[0]), close(ends[1]);
}

}  // namespace

extern "C" {
void* __real_mmap(void*, size_t, int, int, int, off_t);
int __real_munmap(void*, size_t);

void* __wrap_mmap(void* at, size_t size, int access, int flags, int file, off_t offset) {
  if (mappers++ == 0) mapping = __real_mmap(at, mapped_bytes = size, access, flags, file, offset);
  return mapping;
}

int __wrap_munmap(void*, size_t) { return --mappers ? 0 : __real_munmap(mapping, mapped_bytes); }
}

int main() {
  on_each_rank(rounds_and_verdicts);
  on_each_rank(streams);
  giving_up();
  garbage();
  on_each_rank(streams_in_turn);
  on_each_rank(all_reduces);
  yielding();
  choosing_stores();
  for (size_t seed = 0; seed < 36; ++seed) rounds_on_links(seed);
  for (size_t seed = 0; seed < 8; ++seed) flows(seed);
  std::puts("stress: ok");
}
