import gc
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import features
from commcheck._ops.pickling.pickler import dump, load
from commcheck._torch import objects

SIZES = [12, 120_000]  # in the pickle, and a part of its own


def sent(obj):
    return load([np.frombuffer(part, np.uint8).copy() for part in dump(obj)])


def message_bytes(obj):
    return sum(map(len, dump(obj)))


class Tagged(torch.Tensor):
    pass


@given(
    hnp.arrays(hnp.nested_dtypes(max_leaves=3), hnp.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([1, 9000]),
    st.booleans(),
    st.booleans(),
)
def test_any_array_arrives_exact_and_writable(array, repeats, transposed, writable):
    if array.ndim and array.nbytes < 300:
        array = np.repeat(array, repeats, axis=0)
    array = array.T if transposed else array[...]
    array.flags.writeable = writable
    got = sent(array)
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert got.flags.writeable


@pytest.mark.parametrize("size", SIZES)
def test_array_layouts_and_kinds(size):
    grid = np.arange(2.0 * size).reshape(-1, 4)
    masked = np.ma.masked_less(grid, 3)
    cases = [grid[:, 1], grid[::-1], np.broadcast_to(grid[0], grid.shape), grid.astype(object)]
    *got, fortran, got_masked = sent([*cases, grid.T, masked])
    for array, original in zip(got, cases, strict=True):
        assert np.array_equal(array, original) and array.flags.writeable
    assert fortran.flags.f_contiguous and np.array_equal(fortran, grid.T)
    assert got_masked.count() == masked.count()


@given(st.data(), st.sampled_from([64, 100_000]))
def test_any_views_of_one_storage_arrive_exact(data, size):
    base = torch.arange(size, dtype=torch.int32)
    views = []
    for _ in range(data.draw(st.integers(1, 4))):
        flat = base.view(data.draw(st.sampled_from([torch.uint8, torch.int32, torch.int64])))
        view = flat[data.draw(st.slices(len(flat)).filter(lambda s: (s.step or 1) > 0))]
        views.append(view.expand(2, -1) if data.draw(st.booleans()) else view)
    for got, view in zip(sent(views), views, strict=True):
        assert got.dtype == view.dtype and torch.equal(got, view)


@pytest.mark.parametrize("size", SIZES)
def test_tensor_kinds(size):
    values = torch.randn(size)
    complex_values = torch.randn(size, dtype=torch.complex64)
    cases = [
        *(
            values.to(d)
            for d in [torch.bfloat16, torch.float8_e4m3fn, torch.bool, features.REFUSED_DTYPE]
        ),
        *(values[0], values[:0], torch.empty(3, 0, 2), values.view(3, -1).T),
        *(complex_values.conj(), complex_values.conj().imag),
        *(values.to_sparse(), torch.nn.Parameter(values), values.clone().requires_grad_() * 2),
    ]
    for got, original in zip(sent(cases), cases, strict=True):
        assert (type(got), got.requires_grad) == (type(original), original.requires_grad)
        torch.testing.assert_close(got, original, rtol=0, atol=0)
    assert sent(torch.empty(size, device="meta")).is_meta


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation", "ignore:TypedStorage")
def test_a_quantized_tensor():
    tensor = torch.quantize_per_tensor(torch.rand(100), 0.1, 3, torch.quint8)
    assert torch.equal(sent(tensor), tensor)


@pytest.mark.parametrize("size", SIZES)
def test_tensors_that_share_memory_still_do(size):
    base = torch.zeros(size, 2)
    view, whole, again, column = sent([base[2:5], base, base, base[:, 1]])
    whole += 1
    assert again is whole and view.sum() == 6 and column.sum() == size
    first, second = sent([base[:, 0], base[:, 0]])
    assert first.data_ptr() == second.data_ptr()


def test_tied_weights_travel_once():
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 300))
    model[1].weight = model[0].weight
    state, module = sent(model.state_dict()), sent(model)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert module[0].weight is module[1].weight and module[0].weight.requires_grad
    assert message_bytes(model.state_dict()) < 1.1 * model[0].weight.nbytes


def test_a_view_travels_without_the_rest_of_its_storage():
    big = torch.randn(1000, 1000)
    tagged = big[3].as_subclass(Tagged)
    tagged.label = "kept"
    for view in [big[3], big[:, 3], [big[0], big[-1]], torch.nn.Parameter(big[3]), tagged]:
        assert message_bytes(view) < 9000
    got = sent(tagged)
    assert type(got) is Tagged and got.label == "kept" and torch.equal(got, big[3])


def test_large_buffers_are_not_copied_to_be_sent():
    obj = [np.ones(1 << 20), torch.ones(1 << 21), bytes(8 << 20), bytearray(8 << 20)]
    addresses = {np.frombuffer(part, np.uint8).ctypes.data for part in dump(obj)}
    assert obj[1].data_ptr() in addresses
    assert {np.frombuffer(obj[i], np.uint8).ctypes.data for i in (0, 2, 3)} <= addresses
    got = sent(obj)
    assert list(map(type, got)) == list(map(type, obj)) and got[2:] == obj[2:]


def test_arrays_live_in_the_buffers_that_arrived():
    message = [np.array(memoryview(p)) for p in dump([np.ones(1 << 20), torch.ones(1 << 21)])]
    tracemalloc.start()
    array, tensor = load(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert {array.ctypes.data, tensor.data_ptr()} <= {part.ctypes.data for part in message}


def test_a_long_pickle_of_small_things():
    rows = [{"id": n, "box": np.full(4, n), "text": "x" * (n % 50)} for n in range(8000)]
    np.testing.assert_equal(sent(rows), rows)


def test_sending_leaves_the_original_alone():
    tensor = torch.ones(100_000)
    reference = weakref.ref(tensor)
    gc.disable()
    try:
        sent(tensor)
        tensor.untyped_storage().resize_(0)  # as FSDP does
        with pytest.raises(ValueError, match="freed"):
            dump(tensor)
        del tensor
        assert reference() is None
    finally:
        gc.enable()


def test_the_default_device_is_ignored():
    tensors = [torch.ones(size) for size in SIZES]
    with torch.device("meta"):
        got = sent(tensors)
    assert all(map(torch.equal, got, tensors))


@pytest.mark.parametrize(
    ("initialized", "current", "contexts", "chosen"),
    [(False, 0, [], None), (True, 0, [], None), (True, 0, [2], 2), (True, 3, [1, 3], 3)],
)
def test_only_a_gpu_that_has_a_context_is_chosen(initialized, current, contexts, chosen):
    with (
        mock.patch.multiple(
            torch.cuda,
            is_initialized=lambda: initialized,
            current_device=lambda: current,
            device_count=lambda: 4,
        ),
        mock.patch.object(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, create=True),
    ):
        assert objects.gpu_in_use() == chosen


@pytest.mark.parametrize("size", SIZES)
def test_a_gpu_tensor_lands_on_the_cpu_of_a_rank_without_one(size):
    tensor = torch.randn(size)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("commcheck._transport.gpu.await_values"),
    ):
        message = [np.array(memoryview(part)) for part in dump(tensor)]
    with mock.patch.object(objects, "gpu_in_use", return_value=None) as asked:
        assert torch.equal(load(message), tensor)
    asked.assert_called_once()
