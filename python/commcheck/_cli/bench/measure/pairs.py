"""Every rank's side of --pairs: makes the transfers that rank 0 hands out."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commcheck._cli.bench.measure.calls import wait_for
from commcheck._cli.bench.measure.coordinator import Coordinator
from commcheck._cli.bench.measure.progress import RankProgress
from commcheck._cli.bench.measure.survey import Receipt, Survey, Transfer
from commcheck._cli.bench.measure.workspace import Workspace


class PairTester:
    def __init__(
        self,
        space: Workspace,
        coordinator: Coordinator,
        progress: RankProgress,
        size_bytes: int,
        check: bool,
    ) -> None:
        self._space, self._coordinator, self._progress = space, coordinator, progress
        self._size_bytes, self._check = size_bytes, check
        self._token = torch.zeros(1, device=space.group.device)
        self._round = 0

    def run(self, survey: Survey | None, after_round: Callable[[], bool]) -> None:
        """Only rank 0 has the survey, and calls `after_round`, which says whether to go on."""
        rounds = survey.transfers() if survey else iter(())

        def following(receipts: list[Any]) -> list[Transfer] | None:
            assert survey is not None
            if any(receipts):
                survey.record([receipt and Receipt(*receipt) for receipt in receipts])
                if not after_round():
                    return None
            return next(rounds, None)

        receipt = None
        while transfers := self._coordinator.consult(receipt, following):
            self._round += 1
            receipt = None
            for transfer in map(Transfer._make, transfers):
                if self._space.group.rank in transfer[:2]:
                    receipt = self._take_part(transfer)

    def _take_part(self, transfer: Transfer) -> Receipt | None:
        space, group = self._space, self._space.group
        sending = group.rank == transfer.sender
        peer = transfer.receiver if sending else transfer.sender
        self._progress.activity = f"pairs, rank {transfer.sender} to rank {transfer.receiver}"
        pattern = space.moving("uint8")
        times, wrong = [], 0
        for repeat in range(transfer.repeats):
            iteration = 100 * self._round + repeat
            space.reset(1, self._size_bytes)
            buffer = pattern.fill(space.empty("uint8", self._size_bytes), iteration, group.rank)
            if sending:
                self._signal(dist.isend, peer)
                self._signal(dist.irecv, peer)
                wait_for([dist.P2POp(dist.isend, buffer, peer)])
            else:
                # The clock starts before the sender may: a late start would look like a fast link.
                self._signal(dist.irecv, peer)
                start = time.perf_counter()
                self._signal(dist.isend, peer)
                wait_for([dist.P2POp(dist.irecv, buffer, peer)])
                group.synchronize()
                times.append(time.perf_counter() - start)
                if self._check:
                    wrong += pattern.count_wrong(buffer, iteration, peer)
            self._progress.advance()
        group.synchronize()
        return None if sending else Receipt(min(times), wrong if self._check else None)

    def _signal(self, operation: Callable[..., Any], peer: int) -> None:
        wait_for([dist.P2POp(operation, self._token, peer)])
        self._space.group.synchronize()
