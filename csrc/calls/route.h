// Transfers between hosts. _transport/routing.py finds the way, once for each kind of call.
#pragma once

#include "calls/call.h"

namespace commcheck::calls {

// Null if the payloads are not for the links, and so not for a native call.
const Route* find_route(Call& call, const char* collective, long root, size_t size);

// Follows the `post` of the round before the transfer. It awaits that, moves and confirms. `data`
// and `slots` are as for `stream_to_root`; a broadcast has no slots. Returns false, with nothing
// moved, if the group has given up its links in that round.
bool follow_route(Call& call, const Route& route, const char* collective, long root, char* data,
                  const std::vector<char*>& slots, size_t size);

}  // namespace commcheck::calls
