// What a part of the tree has posted in a round, and its form on the wire. Any change here calls
// for a new PROTOCOL in _rounds/bootstrap.py.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace commcheck::links {

// As in _protocol/record.py.
constexpr int64_t kNobody = -1;
constexpr int64_t kEverybody = -2;
constexpr int64_t kTotal = -3;

// Equal records merge, so its size depends only on the payloads that the round delivers.
struct Summary {
  bool unanimous = true;
  int64_t source = 0;
  std::string signature;
  std::vector<std::pair<uint32_t, std::string>> payloads;  // each with its group rank

  // Keeps the payload if `source` asks for it.
  void add(uint32_t group_rank, std::string_view payload);
  void merge(const Summary& other);
  // Puts the payloads in the group's order, and drops what the verdict does not need.
  void conclude();
};

// A frame is a header and a body, each with a checksum that is seeded with the round's number.
constexpr size_t kHeaderBytes = 12;

std::string encode(const Summary& summary, uint64_t number);
// The size of the frame that begins with this header; nothing if the header is damaged.
std::optional<size_t> frame_size(std::string_view header, uint64_t number);
// Nothing if the frame is damaged, or belongs to another round.
std::optional<Summary> decode(std::string_view frame, uint64_t number);

}  // namespace commcheck::links
