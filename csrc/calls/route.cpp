#include "calls/route.h"

#include <pybind11/stl.h>

#include "calls/transfer.h"
#include "links/flow.h"

namespace commcheck::calls {
namespace {

using Digests = std::vector<std::vector<uint32_t>>;  // for each hop of a leg

template <typename Memory>
Digests move_on_host(Call& call, const Leg& leg, Memory memory, size_t size) {
  std::vector<host::Stream::Channel> channels;
  for (const Leg::Hop& hop : leg.hops) {
    const std::vector<size_t> readers(hop.targets.begin(), hop.targets.end());
    channels.push_back({size_t(hop.origin), readers, 0, {{memory(hop), size}}, hop.chunk_bytes});
  }
  host::Stream stream(call.host(), std::move(channels));
  call.move([&](double seconds) { return stream.pump(seconds); });
  Digests digests;
  for (const auto& channel : stream.channels()) digests.push_back(channel.digests);
  return digests;
}

template <typename Memory>
Digests move_on_links(Call& call, const Leg& leg, Memory memory, size_t size) {
  std::vector<links::Flow::Hop> hops;
  for (const Leg::Hop& hop : leg.hops) {
    hops.push_back({hop.origin, hop.targets, {{memory(hop), size}}, hop.chunk_bytes});
  }
  links::Flow flow(std::move(hops));
  call.move([&](double seconds) { return flow.pump(seconds); }, leg.part);
  return flow.digests();
}

}  // namespace

const Route* find_route(Call& call, const char* collective, long root, size_t size) {
  Route& route = call.kind().route;
  if (!route.known) {
    using Hop = std::tuple<size_t, size_t, int64_t, int, std::vector<int>, size_t>;
    using Legs = std::vector<std::pair<py::object, std::vector<Hop>>>;
    const auto legs =
        call.helpers.all.attr("route")(call.comm(), collective, root, size).cast<Legs>();
    for (const auto& [part, hops] : legs) {
      Leg& leg = route.legs.emplace_back(Leg{part, {}});
      call.group().hops += hops.size();
      for (const auto& [sender, first_receiver, weight, origin, targets, chunk_bytes] : hops) {
        leg.hops.push_back({sender, first_receiver, weight, origin, targets, chunk_bytes});
      }
    }
    route.known = true;
  }
  return route.legs.empty() ? nullptr : &route;
}

bool follow_route(Call& call, const Route& route, const char* collective, long root, char* data,
                  const std::vector<char*>& slots, size_t size) {
  call.await();
  if (!call.is_on_links()) return false;
  const auto memory = [&](const Leg::Hop& hop) {
    return slots.empty() || hop.sender == call.group().me ? data : slots[hop.sender];
  };
  uint64_t balance = 0;
  std::map<size_t, std::vector<uint32_t>> by_sender;
  for (const Leg& leg : route.legs) {
    Digests digests = leg.part.is_none() ? move_on_host(call, leg, memory, size)
                                         : move_on_links(call, leg, memory, size);
    for (size_t i = 0; i < digests.size(); ++i) {
      const Leg::Hop& hop = leg.hops[i];
      const auto [row, is_new] = by_sender.emplace(hop.sender, std::move(digests[i]));
      if (is_new)
        balance += hop.weight * host::fingerprint(hop.sender, hop.first_receiver, row->second);
    }
  }
  if (!adds_up_to_zero(call, balance)) {
    py::list rows;
    for (const auto& each : by_sender) rows.append(as_list(each.second));
    call.hand_over("explain_damage", collective, root, size, rows);
  }
  return true;
}

}  // namespace commcheck::calls
