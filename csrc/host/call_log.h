// This process's last calls, in memory that a file can back, so that they outlive a SIGKILL.
// _status/job/call_log.py reads the slots; a change here needs a new version of the record files.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace commcheck::host {

struct LoggedCall {
  uint64_t head;  // the call's index, from 1; written last
  uint64_t number;
  double time;     // Unix time
  char text[352];  // sequence, name, group and site, each ended by a NUL, as far as they fit
  uint64_t tail;   // the index again; written first
};

constexpr size_t kLoggedCalls = 64;
constexpr size_t kCallLogBytes = kLoggedCalls * sizeof(LoggedCall);

// It makes no system call. Needs the GIL, like all but `map_call_file`.
void log_call(uint64_t number, const std::array<std::string_view, 4>& parts);
uint64_t logged_calls();
std::string_view call_log();

// Maps a file of kCallLogBytes and touches its pages. Null where a write to them could wait for a
// network, or need new space and so raise SIGBUS.
LoggedCall* map_call_file(int descriptor);
// Moves the log to such a mapping.
void move_call_log(LoggedCall* mapping);
// Empties it, and lets go of its file.
void reset_call_log();

}  // namespace commcheck::host
