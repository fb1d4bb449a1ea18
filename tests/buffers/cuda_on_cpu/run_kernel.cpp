// Usage: run_kernel DATA_FILE, with one launch a line on standard input:
// "chunk_size offset size offset size ...". Prints a line of digests for each buffer.
// Every buffer gets its own allocation, so AddressSanitizer sees a read past either end.
#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>

#include "crc32c/cuda/launch.h"

using commcheck::crc32c::cuda::Launch;

int main(int, char** argv) {
  std::ifstream data(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    uint64_t chunk_size;
    numbers >> chunk_size;
    Launch::Buffers buffers;
    std::vector<void*> allocations;
    for (size_t offset, size; numbers >> offset >> size;) {
      if (posix_memalign(&allocations.emplace_back(), 512, offset + size) != 0) return 1;
      char* memory = static_cast<char*>(allocations.back());
      data.seekg(0).read(memory, offset + size);
      ASAN_POISON_MEMORY_REGION(memory, offset);
      buffers.emplace_back(reinterpret_cast<uintptr_t>(memory + offset), size);
    }

    Launch launch(0, 0, buffers, chunk_size);
    while (!launch.done()) {
    }
    for (const auto& digests : launch.digests()) {
      for (uint32_t digest : digests) std::cout << digest << ' ';
      std::cout << '\n';
    }
    for (void* memory : allocations) std::free(memory);
  }
}
