// What _transport/transfer.py does for a payload that does not fit a record.
#pragma once

#include "calls/call.h"
#include "host/stream.h"

namespace commcheck::calls {

// The round that confirms a transfer.
bool adds_up_to_zero(Call& call, uint64_t balance);

// Both follow the `post` of the round before the transfer. They await it, move and confirm.
void stream_from_root(Call& call, long root, char* data, size_t size);
// `slots` has the memory for each rank's `size` bytes, or nothing on a rank that only sends.
void stream_to_root(Call& call, long root, char* data, const std::vector<char*>& slots,
                    size_t size);

}  // namespace commcheck::calls
