import contextlib
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import commcheck as cc
import netns
from commcheck._base import hooks
from commcheck._ops.directories import file_systems
from waiting import wait_for


@pytest.mark.ranks(3, hosts=2)
def test_it_is_shared_and_removed_once_all_have_left(rank, tmp_path):
    (tmp_path / str(rank)).mkdir()
    os.chdir(tmp_path / str(rank))
    with cc.shared_tmpdir() as path:
        assert path.parent == tmp_path / "0" and not os.listdir(path)
        cc.safe_barrier()
        (path / str(rank)).symlink_to(tmp_path / str(rank))
        cc.safe_barrier()
        waiting = tmp_path / "0" / "waits to leave"
        if rank == 0:
            hooks.while_waiting.append(waiting.touch)
        if rank == 2:
            wait_for(waiting.exists)
            assert sorted(os.listdir(path)) == ["0", "1", "2"]
    assert not path.exists()

    parent = tmp_path / "new" / "däta \udcff"
    with cc.shared_tmpdir(parent) as outer, cc.shared_tmpdir(str(parent)) as inner:
        assert outer != inner and outer.parent == inner.parent == parent
    assert not os.listdir(parent)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2", "new"]


@pytest.mark.ranks(3)
def test_an_exception_stays_itself_and_reaches_the_others(rank, tmp_path):
    waiting = tmp_path / "rank 0 waits"
    if rank == 0:
        hooks.while_waiting.append(waiting.touch)
    for error in [KeyError("lost"), SystemExit("lost")]:
        # Rank 0 learns of it on leaving, and rank 2 at its next call.
        with (
            pytest.raises(type(error) if rank == 1 else cc.RankError, match="lost") as caught,
            cc.shared_tmpdir(tmp_path) as path,
        ):
            if rank == 1:
                raise error
            if rank == 2:
                try:
                    cc.safe_barrier()
                finally:
                    waiting.unlink(missing_ok=True)
                    wait_for(waiting.exists)
                    (path / "still here").touch()
        if rank == 1:
            assert caught.value is error and error.__context__ is None
            assert [frame.name for frame in traceback.extract_tb(error.__traceback__)][1:] == []
        else:
            assert caught.value.ranks == (1,)
        assert not path.exists()
    cc.safe_barrier()


@pytest.mark.ranks(2)
def test_a_rank_that_handles_the_error_keeps_the_directory(rank, tmp_path):
    with contextlib.suppress(KeyError), cc.shared_tmpdir(tmp_path) as path:
        if rank == 0:
            raise KeyError
        with pytest.raises(cc.RankError):
            cc.safe_barrier()
        with pytest.raises(cc.MismatchError, match="leaving"):
            cc.safe_barrier()
        assert path.is_dir()
    assert not path.exists()


@pytest.mark.ranks(2)
def test_ctrl_c_does_not_wait_and_removes_nothing(rank, tmp_path):
    with (
        pytest.raises(cc.MissingRankError if rank else KeyboardInterrupt),
        cc.shared_tmpdir(tmp_path) as path,
    ):
        cc.safe_barrier()
        if rank == 0:
            signal.raise_signal(signal.SIGINT)
        dist.barrier()
    if rank == 0:
        dist.barrier()
    assert path.is_dir()


@pytest.mark.ranks(2)
def test_a_bad_parent_reaches_all(rank, tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(cc.SharedDirError, match="cannot create it: Not a directory"),
        cc.shared_tmpdir(tmp_path / "file"),
    ):
        pass
    with pytest.raises(cc.RankError, match="must be a path"), cc.shared_tmpdir(rank or tmp_path):
        pass
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("mount", "text"),
    [
        ("mount -t tmpfs disk {0}/data", "does not see it; .* local file system, tmpfs"),
        ("mount -o bind,ro {0}/data {0}/data", "cannot write in it: Read-only"),
        (
            "mount -t tmpfs disk {0}/own && mkdir {0}/own/upper {0}/own/work && mount -t overlay "
            "-o lowerdir={0}/data,upperdir={0}/own/upper,workdir={0}/own/work layers {0}/data",
            "wrote a file there that rank 0 cannot see",
        ),
    ],
    ids=["own disk", "read-only", "copy-on-write"],
)
def test_a_host_that_does_not_share_the_path(tmp_path, mount, text):
    def body(rank):
        with pytest.raises(cc.SharedDirError) as caught, cc.shared_tmpdir(tmp_path / "data"):
            pass
        cc.safe_barrier()
        return caught.value

    (tmp_path / "own").mkdir()
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "precious").touch()
    with netns.Network(2) as net:
        net.hosts[1].run("sh", "-c", mount.format(tmp_path))
        errors = net.run(body, 4, timeout=30)  # half of what NFS would be given
    assert {(error.ranks, str(error)) for error in errors} == {((2, 3), str(errors[0]))}
    with pytest.raises(cc.SharedDirError, match=f"(?s)ranks 2-3 +on host1.*{text}.*Pass a parent"):
        raise errors[0]
    assert os.listdir(tmp_path / "data") == ["precious"]


@contextlib.contextmanager
def slow_nfs(listings):
    """New entries stay hidden until a directory has been listed this many times."""
    exists = Path.exists
    with (
        mock.patch.object(file_systems, "kind_of", return_value="nfs4"),
        mock.patch.object(os, "listdir", wraps=os.listdir) as listdir,
        mock.patch.object(Path, "exists", lambda p: listdir.call_count >= listings and exists(p)),
    ):
        yield


@pytest.mark.ranks(2)
def test_nfs_gets_time_within_the_deadline(rank, tmp_path):
    with slow_nfs(3 if rank else 2), cc.shared_tmpdir(tmp_path) as path:
        assert path.is_dir()
    with (
        slow_nfs(sys.maxsize if rank else 0),
        pytest.raises(cc.SharedDirError, match=r"does not see it.*nfs4") as caught,
        cc.shared_tmpdir(tmp_path, timeout=3),
    ):
        pass
    assert caught.value.ranks == (1,)
    cc.safe_barrier()
    assert not os.listdir(tmp_path)


@pytest.mark.ranks(2)
def test_a_file_system_that_hangs(rank, tmp_path):
    hang = mock.patch.object(Path, "write_bytes", lambda *_: threading.Event().wait(30))
    cc.safe_barrier()
    with (
        hang if rank else contextlib.nullcontext(),
        pytest.raises(cc.SharedDirError, match=r"rank 1 .*no answer from the file system"),
        cc.shared_tmpdir(tmp_path, timeout=3),
    ):
        pass


@pytest.mark.ranks(2, may_die=[1])
def test_a_dead_rank_is_named_on_leaving(rank, tmp_path):
    with pytest.raises(cc.MissingRankError) as caught, cc.shared_tmpdir(tmp_path):
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    assert caught.value.ranks == (1,)


@pytest.mark.ranks(3)
def test_a_subgroup(rank, tmp_path):
    group = dist.new_group([1, 2])
    if rank:
        with cc.shared_tmpdir(tmp_path, group=group, tag="scratch") as path:
            cc.assert_same(path, group=group)
        assert not path.exists()
        with (
            pytest.raises(cc.SharedDirError) as caught,
            cc.shared_tmpdir(tmp_path / str(rank), group=group),
        ):
            pass
        assert caught.value.ranks == (2,)


def test_without_a_process_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyError), cc.shared_tmpdir() as path:
        assert path.parent == tmp_path
        (path / "file").touch()
        raise KeyError
    assert not os.listdir(tmp_path)
