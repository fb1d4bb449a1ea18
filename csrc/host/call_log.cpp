#include "host/call_log.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace commcheck::host {
namespace {

constexpr unsigned kXfsMagic = 0x58465342;

LoggedCall unbacked[kLoggedCalls];
LoggedCall* slots = unbacked;
uint64_t count = 0;

void use(LoggedCall* memory) {
  if (slots != unbacked) munmap(slots, kCallLogBytes);
  slots = memory;
}

}  // namespace

void log_call(uint64_t number, const std::array<std::string_view, 4>& parts) {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  LoggedCall& slot = slots[count++ % kLoggedCalls];
  slot.tail = count;
  std::atomic_thread_fence(std::memory_order_release);
  slot.number = number;
  slot.time = static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
  size_t used = 0;
  for (const std::string_view part : parts) {
    if (used == sizeof slot.text) break;
    used += part.copy(slot.text + used, sizeof slot.text - used - 1);
    slot.text[used++] = '\0';
  }
  std::atomic_thread_fence(std::memory_order_release);
  slot.head = count;
}

uint64_t logged_calls() { return count; }

std::string_view call_log() { return {reinterpret_cast<const char*>(slots), kCallLogBytes}; }

LoggedCall* map_call_file(int descriptor) {
  struct statfs system;
  if (fstatfs(descriptor, &system) != 0) return nullptr;
  const auto kind = static_cast<unsigned>(system.f_type);
  if (kind != TMPFS_MAGIC && kind != EXT4_SUPER_MAGIC && kind != kXfsMagic &&
      kind != OVERLAYFS_SUPER_MAGIC) {
    return nullptr;
  }
  void* memory = mmap(nullptr, kCallLogBytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) return nullptr;
  return static_cast<LoggedCall*>(std::memset(memory, 0, kCallLogBytes));
}

void move_call_log(LoggedCall* mapping) {
  std::copy_n(slots, kLoggedCalls, mapping);
  use(mapping);
}

void reset_call_log() {
  use(unbacked);
  std::fill_n(unbacked, kLoggedCalls, LoggedCall{});
  count = 0;
}

}  // namespace commcheck::host
