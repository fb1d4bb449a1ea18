// Usage: run_variants DATA_FILE, with lines "offset size crc" on standard input.
// Prints the default variant, then a line per variant: its name and, for each case, the results of
// extend, copy and copy_uncached.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <sstream>

#include "crc32c/crc32c.h"

namespace crc32c = commcheck::crc32c;

int main(int, char** argv) {
  std::ostringstream file;
  file << std::ifstream(argv[1]).rdbuf();
  const std::string data = file.str();

  struct Case {
    size_t offset, size;
    uint32_t crc;
  };
  std::vector<Case> cases;
  for (Case next; std::cin >> next.offset >> next.size >> next.crc;) cases.push_back(next);

  std::cout << crc32c::active_variant() << '\n';
  for (std::string_view variant : crc32c::variants()) {
    crc32c::use_variant(variant);
    std::cout << variant;
    for (const auto& [offset, size, crc] : cases) {
      std::cout << ' ' << crc32c::extend(crc, &data[offset], size);
      for (auto copy : {crc32c::copy, crc32c::copy_uncached}) {
        const std::string before(crc % 67, '<'), after(64, '>');
        std::string target = before + std::string(size, '?') + after;
        std::cout << ' ' << copy(crc, &target[before.size()], &data[offset], size);
        if (target != before + data.substr(offset, size) + after) return 1;
      }
    }
    std::cout << '\n';
  }
}
