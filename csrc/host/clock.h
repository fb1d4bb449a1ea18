// The clock of every deadline.
#pragma once

namespace commcheck::host {

// Monotonic seconds, less the time in which this process was suspended (SIGSTOP, a frozen cgroup,
// a paused machine). Under a second of each suspension still counts. The first call starts a
// thread.
double running_time();

}  // namespace commcheck::host
