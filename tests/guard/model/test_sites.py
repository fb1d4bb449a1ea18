"""A site shows the frames that tell two calls below one line of the program apart."""

import pytest
import torch  # noqa: F401 (sites look for it)

from commcheck._guard.model.sites import locate


def site_below(*steps):
    """The site of a call through installed functions, each given as `file.function`."""

    def call():
        return locate(1).text

    for step in reversed(steps):
        file, name = step.split(".")
        module = {"__name__": "library", "below": call}
        exec(compile(f"def {name}(): return below()", f"/site-packages/{file}.py", "exec"), module)
        call = module[name]
    return call().partition(" ")[2]


def test_functions_that_only_pass_a_call_on_are_left_out():
    steps = "a.fit a._call_and_handle_interrupt a._run b.on_epoch_end b.wrapped_fn c.sum d.sum"
    assert site_below(*steps.split()) == "(library: fit > on_epoch_end > sum)"


@pytest.mark.parametrize("one_file", [True, False])
def test_a_deep_stack_keeps_its_entry_and_inner_frames(one_file):
    outer = [f"loop{0 if one_file else n}.outer_function_{n}" for n in range(40)]
    text = site_below("a.fit", *outer, "b.save_checkpoint", "c.sync", "d.barrier")
    assert text.startswith("(library: fit > ")
    assert text.endswith("outer_function_39 > save_checkpoint > sync > barrier)")
    assert len(text) < 200
