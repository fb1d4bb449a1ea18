"""Seeded runs of random calls, sizes, groups and faults on real ranks.

Every rank derives the whole script and everybody's data from the seed, so it knows without any
communication which bytes, or which error, each call must give.
"""

import random
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import commcheck
import strikes
from commcheck.testing import Lost
from commcheck.testing._launch import launch
from commcheck.testing._transports import damaged_transports
from waiting import Flags, is_stopped

CALLS = ["str", "broadcast", "gather", "all_gather", "ragged", "object", "barrier"]
BY_PARTS = ["reduce_scatter", "scatter", "all_to_all"]
CALLS += ["all_reduce", *BY_PARTS]
FAULTS = [None] * 8 + ["slow", "tag", "argument", "flip"]
EDGES = [
    0,
    1,
    4095,
    4096,
    4097,
    16384,
    16385,
    32768,
    65536,
    65537,
    1 << 20,
    (1 << 20) + 1,
    (4 << 20) + 3,
]
ERRORS = {
    "tag": commcheck.MismatchError,
    "argument": commcheck.RankError,
    "flip": commcheck.CorruptionError,
    "late": commcheck.MissingRankError,
    "kill": commcheck.MissingRankError,
    "stop": commcheck.MissingRankError,
}


@dataclass
class Step:
    seed: int
    call: str
    members: list[int]
    root: int
    size: int
    fault: str | None
    victim: int

    def data(self, rank):
        size = self.size * (rank % 3) // 2 if self.call == "ragged" else self.size
        return np.random.default_rng([self.seed, rank]).bytes(size)

    def senders(self):
        return [self.root] if self.call in ("str", "broadcast", "scatter") else self.members

    def expected(self, rank):
        if self.call == "barrier" or (self.call == "gather" and rank != self.root):
            return []
        sent = [np.frombuffer(self.data(sender), np.uint8) for sender in self.senders()]
        if self.call in BY_PARTS:
            sent = [self.split(each)[self.members.index(rank)] for each in sent]
        if "reduce" in self.call:
            sent = [np.sum(sent, 0, np.uint8)]
        return [each.tobytes() for each in sent]

    def split(self, value):
        if isinstance(value, torch.Tensor):
            return value.tensor_split(len(self.members))
        return np.array_split(value, len(self.members))

    def can_flip(self):
        """Whether the victim receives bytes from another rank."""
        sent = zip(self.senders(), self.expected(self.victim), strict=False)
        return any(data for sender, data in sent if sender != self.victim)

    def perform(self, rank, **options):
        data = self.data(rank)
        if self.call == "barrier":
            return commcheck.safe_barrier(**options) or []
        if self.call == "str":
            text = commcheck.safe_broadcast_str(data.decode("latin-1"), self.root, **options)
            return [text.encode("latin-1")]
        if self.call == "object":
            return commcheck.safe_all_gather_object(data, **options)
        stride = 1 + (self.seed + rank) % 2
        array = np.zeros(stride * len(data), np.uint8)[::stride]
        array[:] = np.frombuffer(data, np.uint8)
        value = torch.from_numpy(array) if (self.seed + rank) % 3 else array
        if self.call == "broadcast":
            results = [commcheck.safe_broadcast(value, self.root, **options)]
        elif "reduce" in self.call:
            results = [getattr(commcheck, f"safe_{self.call}")(value, **options)]
        elif self.call == "scatter":
            results = [commcheck.safe_scatter(self.split(value), self.root, **options)]
        elif self.call == "all_to_all":
            results = commcheck.safe_all_to_all(self.split(value), **options)
        elif self.call == "gather":
            results = commcheck.safe_gather(value, self.root, **options) or []
        else:
            results = commcheck.safe_all_gather(value, ragged=self.call == "ragged", **options)
        return [np.asarray(result).tobytes() for result in results]


def script(seed, world_size, steps):
    dice = random.Random(seed)
    everybody = list(range(world_size))
    groups = [everybody] + [
        sorted(dice.sample(everybody, dice.randint(2, world_size))) for _ in "ab"
    ]
    plan, flipped = [], set()
    for number in range(steps):
        last = number == steps - 1
        group = 0 if last else dice.randrange(len(groups))
        members = groups[group]
        size = dice.choice(EDGES) if dice.random() < 0.3 else int(2 ** dice.uniform(0, 19))
        fault = dice.choice(["late", "kill", "stop"] if last else FAULTS)
        root, victim = dice.choice(members), dice.choice(members)
        step = Step(seed * 10**6 + number, dice.choice(CALLS), members, root, size, fault, victim)
        if fault == "flip" and (group in flipped or not step.can_flip()):
            step.fault = None  # two in a row would end the group
        if step.fault == "flip":
            flipped.add(group)
        elif step.fault in (None, "slow"):
            flipped.discard(group)
        plan.append((group, step))
    return groups, plan


def play(rank, step, group, flags):
    """Returns the error's text, if the step has one, for comparison between ranks."""
    struck = step.fault if rank == step.victim else None
    options = {"group": group, "tag": "a"}
    if step.fault in ("late", "kill", "stop"):
        stage_absence(rank, step, flags)
    elif struck == "slow":
        time.sleep(0.02)
    options |= {"tag": {"tag": "b"}, "argument": {"timeout": -1}}.get(struck, {})
    damage = flip_once(step.seed) if struck else None
    try:
        with damaged_transports(damage) if step.fault == "flip" else nullcontext():
            received = step.perform(rank, **options)
    except commcheck.CommCheckError as error:
        assert type(error) is ERRORS.get(step.fault), (step, error)
        tie = step.fault == "tag" and len(step.members) == 2
        assert tie or step.victim in error.ranks, (step, error)
        assert len(error.ranks) == 1 + (step.fault == "flip"), (step, error)
        if step.fault == "late":
            flags.set(f"raised {rank}")
        return str(error)
    assert step.fault not in ERRORS, step
    assert received == step.expected(rank), step
    return None


def stage_absence(rank, step, flags):
    """The victim fails once the others wait. Only a killed one is found without a deadline."""
    victim = strikes.processes()[step.victim]
    others = [each for each in step.members if each != step.victim]
    commcheck.safe_barrier()
    if rank == step.victim and step.fault == "late":
        flags.wait([f"raised {each}" for each in others])
    elif rank == step.victim:
        flags.wait(others)
        strikes.strike(strikes.KILL if step.fault == "kill" else strikes.STOP)
    elif step.fault == "late":
        strikes.time_out_together(flags, others)
    else:
        strikes.flag_when_waiting(flags)
        strikes.time_out_when(lambda: is_stopped(victim))


def flip_once(seed):
    """Damage that flips one random bit of the first bytes that it is shown."""
    dice, pending = random.Random(seed), [True]

    def flip(sender, data):
        if pending and data.nbytes:
            data[dice.randrange(data.nbytes)] ^= 1 << dice.randrange(8)
            pending.clear()

    return flip


def run(seed, steps, links=None):
    """Raises if a rank saw a wrong byte or verdict. Returns how often each fault struck.

    With `links`, there are at least two hosts. By default one seed in four takes the store route.
    """
    least_hosts, links = 1 + bool(links), seed % 4 != 3 if links is None else links
    dice = random.Random(seed)
    world_size = dice.randint(2, 5)
    groups, plan = script(seed, world_size, steps)

    def body(rank):
        if not links:
            strikes.take_the_store_route()
        handles = [None] + [dist.new_group(members) for members in groups[1:]]
        return {
            step.seed: play(rank, step, handles[group], Flags(Path(directory)))
            for group, step in plan
            if rank in step.members
        }

    victim = plan[-1][1].victim
    hosts, store = dice.randint(least_hosts, world_size), dice.choice(["agent", "agent", "file"])
    options = {"hosts": hosts, "store": store, "timings": strikes.UNHURRIED}
    with tempfile.TemporaryDirectory() as directory:
        results = launch(body, world_size, may_die=[victim], timeout=60 + steps, **options)
    survivors = [texts for texts in results if not isinstance(texts, Lost)]
    for _, step in plan:
        assert len({texts[step.seed] for texts in survivors if step.seed in texts}) <= 1, step
    return Counter(step.fault or "healthy" for _, step in plan)
