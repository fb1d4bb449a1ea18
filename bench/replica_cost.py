"""Prints what labels and the comparison of replicas add to a DDP step, for docs/wrong-numbers.md.

That is less than the noise between two jobs, so it adds up the CPU time of the guard's own steps
inside one job, where they find the caches as a real step leaves them.
"""

import argparse
import time

from commcheck.testing import run_ranks


def measure(steps):
    import torch
    from torch import nn

    import commcheck
    from commcheck._guard.intercept import labelling
    from commcheck._guard.replicas import comparison, watch

    spent = []

    def timed(function):
        def call(*arguments):
            start = time.thread_time()
            result = function(*arguments)
            spent.append(time.thread_time() - start)
            return result

        return call

    for owner, name in [
        (labelling, "_contained"),
        (watch.ReplicaWatch, "before_step"),
        (watch.ReplicaWatch, "after_step"),
        (comparison.Comparisons, "_post"),
    ]:
        setattr(owner, name, timed(getattr(owner, name)))
    commcheck.guard()
    layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(512, 256)
    start = time.thread_time()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return sum(spent) / steps, (time.thread_time() - start) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    added, step = run_ranks(lambda rank: measure(steps), world_size=2, timeout=600)[0]
    print(f"{added * 1e6:.0f} us of a step's {step * 1e3:.1f} ms of CPU time: {added / step:.2%}")


if __name__ == "__main__":
    main()
