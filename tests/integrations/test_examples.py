import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

import features
from commcheck.testing._launch import launch

EXAMPLES = Path(__file__).parents[2] / "examples"
OUTPUT = {
    "assert_same": ["before: no difference found", "differs on rank 1, first at 1.bias"],
    "collect_results": ["mean 26.7", "after: [10, 20, 30, 40, 50], mean 30.0"],
    "objects": ["before: ", "rank 1  TypeError: cannot pickle"],
    "run_once": ["after: ['be', 'not', 'or', 'to']"],
    "shared_tmpdir": ["after: ['shard 0', 'shard 1']"],
    "with_accelerate": ["11 results, in order: True"],
    "with_lightning": ["11 samples, error"],
    "with_mmengine": ["'val/samples': 11"],
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    if script.stem == "with_mmengine" and not find_spec("cv2"):
        pytest.skip("mmengine.runner needs opencv-python-headless")
    if script.stem == "with_accelerate":
        features.require_accelerate()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "example")  # Lightning then starts no ranks itself

    def run(rank):
        runpy.run_path(str(script), run_name="__main__")

    launch(run, 2, init=False, timeout=150, preload=["torch._dynamo"])
    printed = capsys.readouterr().out
    assert [text for text in OUTPUT[script.stem] if text not in printed] == []
    assert not os.listdir(tmp_path)
