#include "links/summary.h"

#include <algorithm>
#include <cstring>

#include "crc32c/crc32c.h"

namespace commcheck::links {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

struct Header {
  uint32_t body_size;
  uint32_t body_crc;
  uint32_t crc;  // of the other two, so that no damaged size is ever waited for or allocated
};
static_assert(sizeof(Header) == kHeaderBytes);

uint32_t checksum(uint64_t number, const void* data, size_t size) {
  return crc32c::extend(static_cast<uint32_t>(number), data, size);
}

template <typename T>
void put(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put_text(std::string& out, std::string_view text) {
  put(out, static_cast<uint32_t>(text.size()));
  out.append(text);
}

template <typename T>
bool take(std::string_view& in, T& value) {
  if (in.size() < sizeof value) return false;
  std::memcpy(&value, in.data(), sizeof value);
  in.remove_prefix(sizeof value);
  return true;
}

bool take_text(std::string_view& in, std::string& text) {
  uint32_t size;
  if (!take(in, size) || in.size() < size) return false;
  text = in.substr(0, size);
  in.remove_prefix(size);
  return true;
}

uint64_t as_integer(std::string_view payload) {
  uint64_t value = 0;
  payload.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace

void Summary::add(uint32_t group_rank, std::string_view payload) {
  if (source == kTotal) {
    if (payloads.empty()) payloads.emplace_back();
    std::string& total = payloads[0].second;
    const uint64_t sum = as_integer(total) + as_integer(payload);
    total.clear();
    put(total, sum);
  } else if (source == kEverybody || source == group_rank) {
    payloads.emplace_back(group_rank, payload);
  }
}

void Summary::merge(const Summary& other) {
  unanimous &= other.unanimous && other.source == source && other.signature == signature;
  if (!unanimous) return payloads.clear();
  for (const auto& [group_rank, payload] : other.payloads) add(group_rank, payload);
}

void Summary::conclude() {
  signature.clear();
  std::sort(payloads.begin(), payloads.end());
}

std::string encode(const Summary& summary, uint64_t number) {
  std::string frame(kHeaderBytes, 0);
  put<uint8_t>(frame, summary.unanimous);
  put(frame, summary.source);
  put_text(frame, summary.signature);
  for (const auto& [group_rank, payload] : summary.payloads) {
    put(frame, group_rank);
    put_text(frame, payload);
  }
  const size_t size = frame.size() - kHeaderBytes;
  Header header{static_cast<uint32_t>(size), checksum(number, &frame[kHeaderBytes], size), 0};
  header.crc = checksum(number, &header, offsetof(Header, crc));
  std::memcpy(frame.data(), &header, sizeof header);
  return frame;
}

std::optional<size_t> frame_size(std::string_view bytes, uint64_t number) {
  Header header;
  if (!take(bytes, header) || header.crc != checksum(number, &header, offsetof(Header, crc))) {
    return std::nullopt;
  }
  return kHeaderBytes + header.body_size;
}

std::optional<Summary> decode(std::string_view frame, uint64_t number) {
  Header header;
  uint8_t unanimous;
  Summary summary;
  if (frame_size(frame, number) != frame.size() || !take(frame, header) ||
      header.body_crc != checksum(number, frame.data(), frame.size()) || !take(frame, unanimous) ||
      !take(frame, summary.source) || !take_text(frame, summary.signature)) {
    return std::nullopt;
  }
  summary.unanimous = unanimous;
  while (!frame.empty()) {
    auto& [group_rank, payload] = summary.payloads.emplace_back();
    if (!take(frame, group_rank) || !take_text(frame, payload)) return std::nullopt;
  }
  return summary;
}

}  // namespace commcheck::links
