"""`commcheck guard` runs a program as `python` would, and a fault decides the exit status."""

import json

import pytest

from commcheck._cli.main import main
from guard.launching import python

SHOW = """
import json, sys, __main__
facts = [sys.argv, __name__, __file__, __main__.__file__, sys.path[0], "torch" in sys.modules]
print(json.dumps(facts))
sys.exit(7)
"""

LISTENS = """
import multiprocessing, os, sys, threading, time

def main(rank):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    group = dist.new_group()
    if rank:
        threading.Thread(target=dist.broadcast, args=(torch.ones(1), 0, group), daemon=True).start()
        time.sleep(0.3)
    dist.barrier()
    while not (rank or os.path.exists("done")):
        time.sleep(0.01)

if __name__ == "__main__":
    ranks = [multiprocessing.get_context("spawn").Process(target=main, args=(r,)) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    ranks[1].join()
    open("done", "w").close()
    ranks[0].join()
    print([rank.exitcode for rank in ranks])
"""

# No call fails, and the guard finds out only at exit.
SPAWNS_RANKS = """
import multiprocessing, os, sys

def main(rank):
    import torch, torch.distributed as dist
    os.environ["COMMCHECK_HOST_ID"] = str(rank)
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    try:
        dist.broadcast(torch.ones(4, dtype=torch.int32 if rank else torch.float32), 0)
    except RuntimeError:
        pass

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    if sys.argv[1] == "fork":
        import torch
    ranks = [context.Process(target=main, args=(rank,)) for rank in range(2)]
    [each.start() for each in ranks]
    [each.join() for each in ranks]
    print([each.exitcode for each in ranks])
"""


@pytest.mark.parametrize("program", [["tool/show.py"], ["-m", "tool.show"], ["tool"]])
def test_the_program_sees_what_python_would_show_it(program, tmp_path):
    (tmp_path / "tool").mkdir()
    for name in ("show.py", "__main__.py"):
        (tmp_path / "tool" / name).write_text(SHOW)
    words = [*program, "--strict", "-h", "--", "a b"]
    plain = python(tmp_path, *words)
    guarded = python(tmp_path, "-m", "commcheck", "guard", "--data", *words)
    assert json.loads(guarded.stdout) == json.loads(plain.stdout)
    assert guarded.returncode == plain.returncode == 7


@pytest.mark.parametrize("rank", ["--local_rank=0", "--local-rank=12"])
def test_a_launchers_local_rank_goes_to_the_program(rank, tmp_path):
    (tmp_path / "show.py").write_text(SHOW)
    done = python(tmp_path, "-m", "commcheck", rank, "guard", "--strict", "show.py", "a")
    assert json.loads(done.stdout)[0] == ["show.py", rank, "a"]


@pytest.mark.parametrize(
    ("inherited", "options", "passed_on"),
    [(None, [], "1"), ("0", ["--data"], "data"), ("Strict", ["--data"], "strict,data")],
)
def test_children_inherit_the_modes(inherited, options, passed_on, tmp_path):
    (tmp_path / "show.py").write_text("import os; os.system('echo $COMMCHECK_GUARD')")
    done = python(tmp_path, "-m", "commcheck", "guard", *options, "show.py", guard=inherited)
    assert done.stdout == f"{passed_on}\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["no.py"], "no.py"),
        (["--fast", "x"], "--fast"),
    ],
)
def test_bad_usage(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["guard", *words])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_fault_at_exit_fails_ranks_that_the_program_starts(method, tmp_path):
    (tmp_path / "job.py").write_text(SPAWNS_RANKS)
    done = python(tmp_path, "-m", "commcheck", "guard", "job.py", method)
    assert 1 in json.loads(done.stdout.splitlines()[-1]), done.stderr  # Gloo may print too
    assert "MismatchError: broadcast (call 1): rank 1 disagrees on the dtype" in done.stderr


def test_a_daemon_thread_that_waits_at_exit_does_not_abort_its_rank(tmp_path):
    (tmp_path / "job.py").write_text(LISTENS)
    done = python(tmp_path, "-m", "commcheck", "guard", "job.py")
    assert done.stdout.splitlines()[-1] == "[0, 0]", done.stderr
