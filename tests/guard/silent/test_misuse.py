"""Mistakes that one rank makes alone."""

import re

import torch
import torch.distributed as dist

from guard.faults import FAULTS, SIZE
from guard.helpers import set_timings


def test_each_is_reported_once_with_its_line(job):
    names = [
        *("outputs_that_share_memory", "tensor_changed_in_flight"),
        *("dropped_send", "call_in_forked_worker"),
    ]

    def run(rank):
        set_timings(work_handover=60)  # Otherwise the dropped send would hang, as in plain torch.
        for name in names * 2:
            FAULTS[name].program(rank)
        dist.all_to_all_single(both := torch.ones(SIZE), both)

    job.run(run, SIZE)
    for name in names:
        assert len(re.findall(FAULTS[name].cause, job.log)) == 1, name
    assert job.log.count("its output shares memory with its input") == 1
    assert len(job.complaints) == len(names) + 1


def test_views_and_other_ways_of_waiting_are_no_fault(job):
    def run(rank):
        flat = torch.ones(8)
        work = dist.all_reduce(flat[:4], async_op=True)
        flat[4:] += 1
        work.wait()
        dist.all_gather_into_tensor(flat, flat[4 * rank :][:4], async_op=True).wait()
        dist.all_gather(list(flat.view(4, 2).T), torch.ones(4))
        dist.all_gather([torch.empty(0)] * 2, torch.empty(0))

        dist.all_reduce(flat, async_op=True)
        dist.barrier()  # Gloo's waits for earlier calls
        flat += 1
        work = dist.all_reduce(flat, async_op=True)
        while not work.is_completed():
            pass
        flat += 1
        dist.all_reduce(flat, async_op=True).get_future().wait()
        flat += 1
        work = dist.all_reduce(flat, async_op=True)
        flat.unsqueeze_(0)
        work.wait()
        with torch.inference_mode():
            dist.all_reduce(torch.ones(1), async_op=True).wait()

        if rank == 0:
            work = dist.isend(flat, 1)
            dist.recv(torch.zeros(1), 1)  # the reply
            flat += 1
            del work
        else:
            dist.recv(flat, 0)
            dist.send(torch.zeros(1), 0)
        dist.barrier()

    job.run(run, hosts=2)
    assert not job.complaints
