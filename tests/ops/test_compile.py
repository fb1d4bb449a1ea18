import subprocess
import sys
import warnings

import pytest
import torch

import commcheck as cc

# Else the compiler looks at the standard library's frames below a call, and leaves them.
SKIPS_CALLEES = hasattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")


@pytest.mark.ranks(2, timeout=120, preload=["torch._dynamo"])
def test_each_checked_call_is_one_graph_break(rank, tmp_path):
    from torch._dynamo.utils import counters

    def compile_and_run(step):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(step, backend="eager")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for _ in range(2):
                compiled(torch.ones(2))
        breaks = sum(counters["graph_break"].values())
        return counters["stats"]["unique_graphs"], breaks, counters["frames"]["total"]

    for name, arguments in {
        "assert_same": [1],
        "checksum": [b"a"],
        "collect_results": [[rank], [rank]],
        "run_once": [int],
        "safe_all_gather": [torch.ones(1)],
        "safe_all_gather_object": [1],
        "safe_all_reduce": [{"loss": torch.ones(1)}],
        "safe_barrier": [],
        "safe_broadcast": [torch.ones(1)],
        "safe_broadcast_object": [1],
        "safe_broadcast_str": ["a"],
        "safe_gather": [torch.ones(1)],
        "safe_gather_object": [1],
    }.items():

        def step(x, call=getattr(cc, name), arguments=arguments):  # noqa: B008
            x = x.sin()
            call(*arguments)
            return x.cos()

        graphs, breaks, frames = compile_and_run(step)
        assert (graphs, breaks) == (2, 1) and (frames == 2 or not SKIPS_CALLEES), name

    def in_a_directory(x):
        with cc.shared_tmpdir(tmp_path):
            return x.sin()

    graphs, _, frames = compile_and_run(in_a_directory)
    assert graphs <= 1 and (frames <= 2 or not SKIPS_CALLEES)

    def mismatch(x):
        cc.safe_barrier(tag=rank)

    with pytest.raises(cc.MismatchError, match=r"at test_compile\.py:\d+"):
        compile_and_run(mismatch)


def test_the_calls_may_be_imported_before_torch():
    code = f"""
import sys
from commcheck import safe_all_gather
assert "torch" not in sys.modules
import torch
step = torch.compile(lambda x: safe_all_gather(x.sin())[0].cos(), backend="eager")
step(torch.ones(2))
counters = torch._dynamo.utils.counters
assert counters["stats"]["unique_graphs"] == 2
assert counters["frames"]["total"] == 2 or not {SKIPS_CALLEES}
"""
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", code], check=True, timeout=120
    )
