"""CUDA arrays on Gloo, whose send and receive take only host memory.

They travel as CPU data does, but both ends take their digests on the device, so the copies to and
from the host are checked too.
"""

from collections.abc import Mapping

import numpy as np

from commcheck._buffers.cuda import DeviceBytes
from commcheck._comm import Call
from commcheck._transport.gpu.checksums import digests_of
from commcheck._transport.gpu.lane import Lane
from commcheck._transport.plan import Digests, Plan
from commcheck._transport.routing import move_on_hosts


class OverHost:
    hint = ""

    def __init__(
        self, call: Call, lane: Lane, plan: Plan, views: Mapping[int, DeviceBytes], longest: int
    ) -> None:
        me = call.comm.group_rank
        self._call, self._lane, self._plan = call, lane, plan
        self._copies = {sender: np.empty(view.size, np.uint8) for sender, view in views.items()}
        self._incoming = {sender: view for sender, view in views.items() if sender != me}
        self._digests: Digests = {}
        if me in views:
            self._digests = digests_of(lane, plan, {me: views[me]})
            lane.gpu.library.copy_to_host(views[me].flat(), self._copies[me])
        lane.drain("a copy")

    def move(self) -> Digests:
        if self._copies:
            payloads = {sender: [copy] for sender, copy in self._copies.items()}
            move_on_hosts(self._call, self._plan, payloads)
        return self._digests | (self._lane.run(self._upload) if self._incoming else {})

    def _upload(self) -> Digests:
        for sender, view in self._incoming.items():
            self._lane.gpu.library.copy_from_host(view.flat(), self._copies[sender])
            view.write_back()
        return digests_of(self._lane, self._plan, self._incoming)
