// Lets a rank say why it ends, and keeps a wrong value from ending in status 0.
#pragma once

namespace commcheck::host {

constexpr int kDelaySeconds = 3;

// From now on, SIGTERM and an uncaught C++ exception write '!' to the descriptor, and take effect
// at `let_die` or after the delay. -1 ends this. A program's own SIGTERM handler is left alone.
void delay_death(int descriptor);
void let_die();
bool is_terminated();

// Turns an exit status of 0 into 1, after the interpreter has shut down as usual.
void fail_at_exit();

}  // namespace commcheck::host
