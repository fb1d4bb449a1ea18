"""The quick recipes of docs/launchers.md. The others are in slow_launchers.py."""

from guard.launching import PROGRAMS, assert_named, python


def test_torchrun(tmp_path):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    program = [PROGRAMS / "with_ddp.py", "--fault"]
    done = python(tmp_path, "-m", "torch.distributed.run", *options, *program, guard="1")
    assert_named(done, "all_reduce.* at with_ddp.py", "barrier.* at with_ddp.py")


def test_lightning(tmp_path):
    done = python(tmp_path, "-m", "commcheck", "guard", PROGRAMS / "with_lightning.py", "--fault")
    # Both ranks are in `fit`, and only Lightning's own frames tell the calls apart.
    assert_named(done, r"\(lightning: fit > .*eval_epoch_metrics", "fit > .*on_train_epoch_end")
