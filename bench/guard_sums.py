"""Which flipped bits the guard's data mode catches in a sum, and how fast its pass reads.

    python bench/guard_sums.py [--trials 20] [--elements 4096 262144] [--ranks 2 8 64]

Ranks with normally distributed gradients are simulated in one process. They add as a ring does, and
one bit of one partial sum flips on the middle link. The guard's own code then judges the result.
"""

import argparse
import functools
import random
import sys
import timeit
from pathlib import Path

import torch

from commcheck._guard.data.readings import FLOATS
from commcheck._native import crc32c, sums

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from guard.data.simulation import begin, chain, describe, flip, is_suspected, judge


def trial(parts, healthy):
    """For each bit of one element, whether its flip is caught."""
    payloads, index = begin(parts, random.getrandbits(64)), random.randrange(len(healthy))
    assert not is_suspected(describe(payloads, healthy))
    bits, result = 8 * healthy.itemsize, healthy.clone()

    def damage(copies):
        for bit in range(bits):
            flip(copies, bit, bit)

    for value in chain([each[index].repeat(bits) for each in parts], damage):
        result[index] = value
        descriptions = describe(payloads, result)
        yield is_suspected(descriptions) and judge(descriptions) is not None


def caught_bits(dtype, ranks, elements, trials):
    """Those that are caught in at least 4 of 5 trials, and the share of all flips."""
    parts = [(torch.randn(elements) * 1e-3).to(dtype) for _ in range(ranks)]
    healthy, bits = chain(parts), 8 * dtype.itemsize
    by_bit = zip(*(list(trial(parts, healthy)) for _ in range(trials)), strict=True)
    shares = [sum(each) / trials for each in by_bit]
    usual = [bit for bit, share in enumerate(shares) if share >= 0.8]
    runs = zip(
        (bit for bit in usual if bit - 1 not in usual),
        (bit for bit in usual if bit + 1 not in usual),
        strict=True,
    )
    listed = ", ".join(f"{low}-{high}" if high > low else str(low) for low, high in runs)
    return f"{listed or 'none'} ({sum(shares) / bits:.0%})"


def show_speed():
    print("\n| dtype, 1 MiB | Pass | To CRC32C alone | To torch's `sum` |\n" + "|---" * 4 + "|")
    for dtype, kind in FLOATS.items():
        values = torch.randn(count := (1 << 20) // dtype.itemsize).to(dtype)
        steps = [
            functools.partial(sums.summarize, (kind, count, 1), [(values.data_ptr(), 0, count)]),
            functools.partial(crc32c.extend, values.view(torch.uint8).numpy()),
            values.sum,
        ]
        own, *peers = (min(timeit.repeat(step, number=5, repeat=20)) / 5 for step in steps)
        ratios = " | ".join(f"{own / peer:.1f}x" for peer in peers)
        print(f"| {str(dtype)[6:]} | {own * 1e6:.0f} us | {ratios} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20, help="for each bit")
    parser.add_argument("--elements", type=int, nargs="+", default=[4096, 1 << 18])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 64])
    parser.add_argument("--speed", action="store_true", help="time the pass instead")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if options.speed:
        return show_speed()
    print("| dtype | Elements |", *(f"{ranks} ranks |" for ranks in options.ranks))
    print("|---" * (2 + len(options.ranks)) + "|")
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for elements in options.elements:
            cells = [caught_bits(dtype, n, elements, options.trials) for n in options.ranks]
            print(f"| {str(dtype)[6:]} | {elements:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
