#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "host/segment.h"
#include "host/waiting.h"

namespace commcheck::host {

struct Record {
  std::string_view signature;  // what all ranks must agree on
  std::string_view payload;
  std::string_view site;
};

// The ranks of one host meet in numbered rounds: each posts a record and is counted. A round is
// complete once all are counted. Closing freezes the count, so a round either completes for every
// rank or for none. Members are numbered by their position in `seats`.
class Rounds {
 public:
  Rounds(std::shared_ptr<Segment> segment, std::vector<size_t> seats);

  size_t size() const { return seats_.size(); }
  size_t own() const { return own_; }
  uint64_t number() const { return number_; }
  Seat& seat(size_t member) const { return segment_->seat(seats_.at(member)); }
  Bell& bell() const { return header_.bell; }
  // Whether spinning would only keep other members off the processor.
  bool crowded() const { return crowded_; }

  // Begins the next round.
  void post(const Record& record);
  bool complete() const { return (header_.arrivals.load() & ~kClosed) >= number_ * size(); }
  bool closed() const { return header_.arrivals.load() & kClosed; }
  bool settled() const { return header_.arrivals.load() >= number_ * size(); }
  // Waits for a few microseconds at most. Returns whether the round is settled.
  bool spin() const;
  // Returns whether the round is complete.
  bool wait(double seconds) const;
  // Gives up on the current round. Returns false, and does nothing, if it is complete.
  bool give_up();
  // Closes whichever round is the first incomplete one.
  void close();
  uint64_t arrived(size_t member) const { return seat(member).arrived.load(); }
  bool alive(size_t member) const { return segment_->alive(seats_.at(member)); }

  // A private, verified copy of a member's record; nothing if it is damaged or stale.
  std::optional<Record> read(size_t member, RecordSlot& copy) const;

  // The leader hands the verdict of all hosts to the others.
  void publish(std::string_view verdict);
  bool wait_published(double seconds) const;
  std::string published() const;

  // True for the first caller with each higher ticket.
  bool claim(size_t duty, uint64_t ticket);
  void set_exit_reason(std::string_view text);
  std::string exit_reason(size_t member) const;
  // The first report stands.
  void propose_report(std::string_view text);
  std::string report() const;

 private:
  uint32_t seal(size_t member, const RecordSlot& slot, size_t text_size) const;

  const std::shared_ptr<Segment> segment_;
  Header& header_;
  const std::vector<size_t> seats_;
  const size_t own_;
  const bool crowded_;
  uint64_t number_ = 0;
};

}  // namespace commcheck::host
