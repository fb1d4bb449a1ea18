"""The quick recipes of docs/launchers.md. The others are in slow_launchers.py."""

from guard.launching import assert_named, lightning, torchrun


def test_torchrun(tmp_path):
    done = torchrun(tmp_path, "--fault")
    assert_named(done, "all_reduce.* at with_ddp.py", "barrier.* at with_ddp.py")


def test_lightning(tmp_path):
    done = lightning(tmp_path, "--fault")
    # Both ranks are in `fit`, and only Lightning's own frames tell the calls apart.
    assert_named(done, r"\(lightning: fit > .*eval_epoch_metrics", "fit > .*on_train_epoch_end")
