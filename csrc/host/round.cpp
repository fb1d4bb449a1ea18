#include "host/round.h"

#include <cstring>
#include <stdexcept>

#include "crc32c/crc32c.h"

namespace commcheck::host {
namespace {

void write(Note& note, std::string_view text) {
  if (text.size() > sizeof note.text) throw std::length_error("the note is too long");
  if (note.size.load() != 0) return;  // others may be reading it
  text.copy(note.text, text.size());
  note.size.store(static_cast<uint32_t>(text.size()));
}

std::string text_of(const Note& note) {
  return {note.text, std::min<size_t>(note.size.load(), sizeof note.text)};
}

bool outnumber_processors(size_t members) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return false;
  // A rank that is pinned to one processor says nothing about the others.
  const long usable = CPU_COUNT(&allowed) > 1 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  return members > static_cast<size_t>(usable);
}

}  // namespace

Rounds::Rounds(std::shared_ptr<Segment> segment, std::vector<size_t> seats)
    : segment_(std::move(segment)),
      header_(segment_->header()),
      seats_(std::move(seats)),
      own_(std::find(seats_.begin(), seats_.end(), segment_->own_seat()) - seats_.begin()),
      crowded_(outnumber_processors(seats_.size())) {
  if (own_ == size() || *std::max_element(seats_.begin(), seats_.end()) >= segment_->seats()) {
    throw std::out_of_range("the seats do not fit the segment");
  }
}

uint32_t Rounds::seal(size_t member, const RecordSlot& slot, size_t text_size) const {
  const auto seed = static_cast<uint32_t>(number_ * kMaxSeats + member);
  const char* start = reinterpret_cast<const char*>(&slot) + offsetof(RecordSlot, sizes);
  return crc32c::extend(seed, start, sizeof slot.sizes + text_size);
}

void Rounds::post(const Record& record) {
  const std::string_view fields[] = {record.signature, record.payload, record.site};
  const size_t text_size = fields[0].size() + fields[1].size() + fields[2].size();
  if (text_size > sizeof RecordSlot::text) throw std::length_error("the record is too long");
  ++number_;

  // Sealed in private memory, so that the checksum also covers the way into the segment.
  RecordSlot draft;
  char* end = draft.text;
  for (int field = 0; field < 3; ++field) {
    draft.sizes[field] = static_cast<uint16_t>(fields[field].size());
    end += fields[field].copy(end, fields[field].size());
  }
  draft.crc = seal(own_, draft, text_size);
  Seat& mine = seat(own_);
  std::memcpy(&mine.records[number_ % 2], &draft, offsetof(RecordSlot, text) + text_size);

  uint64_t count = (number_ - 1) * size();
  while (!header_.arrivals.compare_exchange_weak(count, count + 1)) {
    if (count & kClosed) return;
  }
  mine.arrived.store(number_, std::memory_order_release);
  if (count + 1 == number_ * size()) ring(bell());
}

bool Rounds::spin() const {
  return settled() || (!crowded_ && spin_until([this] { return settled(); }));
}

bool Rounds::wait(double seconds) const {
  wait_until(bell(), after(seconds), [this] { return settled(); });
  return complete();
}

bool Rounds::give_up() {
  uint64_t count = header_.arrivals.load();
  do {
    if ((count & ~kClosed) >= number_ * size()) return false;
  } while (!header_.arrivals.compare_exchange_weak(count, count | kClosed));
  ring(bell());
  return true;
}

void Rounds::close() {
  header_.arrivals.fetch_or(kClosed);
  ring(bell());
}

std::optional<Record> Rounds::read(size_t member, RecordSlot& copy) const {
  const RecordSlot& slot = seat(member).records[number_ % 2];
  std::memcpy(&copy, &slot, offsetof(RecordSlot, text));
  const size_t signature = copy.sizes[0], payload = copy.sizes[1], site = copy.sizes[2];
  const size_t text_size = signature + payload + site;
  if (text_size > sizeof copy.text) return std::nullopt;
  std::memcpy(copy.text, slot.text, text_size);
  if (seal(member, copy, text_size) != copy.crc) return std::nullopt;
  return Record{{copy.text, signature},
                {copy.text + signature, payload},
                {copy.text + signature + payload, site}};
}

void Rounds::publish(std::string_view verdict) {
  if (verdict.size() > segment_->board_bytes()) throw std::length_error("the verdict is too long");
  header_.board_size = verdict.copy(segment_->board(), verdict.size());
  header_.board_round.store(number_);
  ring(bell());
}

bool Rounds::wait_published(double seconds) const {
  const auto done = [this] { return header_.board_round.load() == number_; };
  wait_until(bell(), after(seconds), [&] { return done() || closed(); });
  return done();
}

std::string Rounds::published() const {
  if (header_.board_round.load() != number_) return "";
  return {segment_->board(), std::min<size_t>(header_.board_size, segment_->board_bytes())};
}

bool Rounds::claim(size_t duty, uint64_t ticket) {
  if (duty >= std::size(header_.claims)) throw std::out_of_range("no such duty");
  uint64_t highest = header_.claims[duty].load();
  while (highest < ticket) {
    if (header_.claims[duty].compare_exchange_weak(highest, ticket)) return true;
  }
  return false;
}

void Rounds::set_exit_reason(std::string_view text) { write(seat(own_).exit_reason, text); }

std::string Rounds::exit_reason(size_t member) const { return text_of(seat(member).exit_reason); }

void Rounds::propose_report(std::string_view text) {
  write(seat(own_).report, text);
  uint32_t nobody = 0;
  header_.reporter.compare_exchange_strong(nobody, static_cast<uint32_t>(own_ + 1));
}

std::string Rounds::report() const {
  const uint32_t reporter = header_.reporter.load();
  return reporter == 0 || reporter > size() ? "" : text_of(seat(reporter - 1).report);
}

}  // namespace commcheck::host
