import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import re
import subprocess
import sys
import threading
import tracemalloc
import types
import typing
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import commcheck as cc
from commcheck._ops.values import Digester
from verdicts import attempt

NAN = float("nan")
GRID = torch.arange(6.0).view(2, 3)
Colour = enum.Enum("Colour", "RED BLUE")


@dataclasses.dataclass
class Options:
    lr: float
    host: str = dataclasses.field(default="", compare=False)


def of(value, strict=True):
    return Digester(strict).digest(value)


def cycle():
    items = [1]
    items.append(items)
    return items


def padded_records(filler):
    array = np.full(32, filler, np.uint8).view(np.dtype("u1,i8", align=True))
    array["f0"], array["f1"] = 1, 2
    return array


def test_equal_values_have_one_digest():
    word = "a" * 50
    for first, second in [
        (GRID, GRID.T.contiguous().T),
        (GRID, GRID.numpy()),
        (GRID.to_sparse(), GRID.to_sparse()),
        (torch.tensor([NAN]), torch.tensor([NAN])),
        ([NAN, 1, 0.0, 2.5, True], [float("nan"), 1.0, -0.0, np.float32(2.5), np.True_]),
        ({"a": 1, 2: None}, {2.0: None, "a": 1}),
        ([0.5, 2**80, "a", (2, 3)], [Fraction(1, 2), 2.0**80, np.str_("a"), GRID.shape]),
        (list(range(5000)), [*range(4999), 4999.0]),
        ([word, word], [word, "".join(["a"] * 50)]),
        (argparse.Namespace(a=1, b=GRID), argparse.Namespace(b=GRID.clone(), a=1)),
        (Options(0.1, "here"), Options(0.1, "there")),
        (np.array(["x", [1]], object), np.array(["x", [1]], object)),
        (padded_records(0), padded_records(255)),
        (cycle(), cycle()),
    ]:
        assert of(first) == of(second), first


def test_different_values_have_different_digests():
    values = [
        *(None, 0, 1, -1, "1", b"1", 0.1, Fraction(1, 10), 1j, NAN, float("inf"), 10**5000),
        *([], (), {}, set(), [[]], [1, 2], [2, 1], [[1], 2], [[1, 2]], {1}, {2}, {(1, 2)}),
        *({1: 2}, {"1": 2}, {1: 2, 2: 1}, {1: 1, 2: 2}, {0.5: 2}, {None: 2}, {"a": None}),
        *(GRID, GRID.view(3, 2), GRID.view(torch.int32), GRID + 1, GRID.to_sparse()),
        *((GRID * 2).to_sparse(), np.ma.masked_less([1, 2], 2), np.ma.masked_less([1, 2], 0)),
        *(Colour.RED, Colour.BLUE, Path("a"), Path("b"), torch.float16, torch.float32, int, len),
        *(torch.device("cpu"), torch.device("cuda", 1), re.compile("a"), re.compile("b")),
        *(datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), range(3), range(4)),
        *(collections.deque([1]), collections.deque([2]), Options(1), Options(2), cycle()),
        *(np.datetime64(1, "s"), np.timedelta64(1, "s"), np.ones(1, np.longdouble)),
    ]
    assert len(set(map(of, values))) == len(values)


leaves = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.5, 1.0, "", "a", b"a"])
plain_values = st.recursive(
    leaves | st.frozensets(leaves, max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(leaves, inner, max_size=2),
    max_leaves=3,
)


@given(plain_values, plain_values)
def test_digests_agree_with_equality(first, second):
    assert (of(first) == of(second)) == (first == second)


def test_the_hash_seed_does_not_matter():
    code = (
        "from commcheck._ops.values import *; words = frozenset('abcdefgh'); "
        "print(Digester(True).digest([words, {words: 1}, dict.fromkeys(words), "
        "lambda x: x in {'a', 'b', 'c'} or words]))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "12"
    }
    assert len(outputs) == 1


@pytest.mark.ranks(3, hosts=2)
def test_healthy_replicas_pass_and_a_weight_is_named(rank):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(11)), nn.BatchNorm1d(4))
    model(torch.randn(8, 4) + rank)
    cc.assert_same(model)
    with pytest.raises(cc.MismatchError, match=r"first at \['11.running_mean'\]"):
        cc.assert_same(model.state_dict())
    if rank == 0:
        model[2].bias.data[0] += 1
        model[10].weight.data[0] += 1
    with pytest.raises(cc.MismatchError, match=r"on rank 0, first at 2\.bias") as caught:
        cc.assert_same(model)
    assert caught.value.ranks == (0,)
    assert "Other entries differ too, on rank 0" in str(caught.value)
    assert len(set(cc.safe_all_gather_object(str(caught.value)))) == 1


@pytest.mark.ranks(3)
def test_the_message_shows_small_values_but_no_secret(rank):
    usual = {"db": {"password": "hunter2"}, "steps": [1, 2], "lr": 0.1, "optimizer": "sgd"}
    usual |= {"betas": torch.tensor([0.5]), "tags": {"a"}, "act": lambda x: x + 1}
    for odd, text in [
        (usual | {"db": {"password": "hunter3"}}, r"\['db'\]\['password'\]"),
        (usual | {"extra": 1}, r"\['extra'\]\n +ranks 0-1 +missing"),
        (usual | {"steps": [1]}, r"\['steps'\]\[1\]\n.*\n +rank 2 +missing"),
        (usual | {"lr": 0.2}, r"\['lr'\]\n +ranks 0-1 +0\.1\n +rank 2 +0\.2$"),
        (usual | {"optimizer": "adam"}, r"'sgd'\n +rank 2 +'adam'$"),
        (usual | {"optimizer": "db://me:hunter2@host"}, r"rank 2 +string, digest"),
        (usual | {"betas": torch.tensor([0.25])}, r"\[0\.5\]\n.*\[0\.25\]"),
        (usual | {"tags": {"a", "b"}}, r"\['tags'\]\['b'\]\n +ranks 0-1 +missing"),
        (usual | {"act": lambda x: x + 2}, r"\['act'\]\.__code__"),
        (None, r"ranks 0-1 +mapping\n +rank 2 +None"),
    ]:
        with pytest.raises(cc.MismatchError, match=text) as caught:
            cc.assert_same(odd if rank == 2 else usual)
        assert caught.value.ranks == (2,) and "hunter" not in str(caught.value)


def test_equal_paths_and_moments_have_one_digest():
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.timezone.utc)
    elsewhere = noon.astimezone(datetime.timezone(datetime.timedelta(hours=9)))
    assert of([Path("a/b"), noon]) == of([Path("a") / "b", elsewhere])
    assert of(noon) != of(elsewhere.replace(hour=12))


def test_a_decorated_method_counts_without_its_globals():
    def model(rank):
        step = torch.no_grad()(types.FunctionType((lambda self: RANK).__code__, {"RANK": rank}))  # noqa: F821
        return type("Net", (), {"step": step, "_step": step})

    assert of(model(0)) == of(model(1))


@pytest.mark.skipif(not hasattr(types, "LazyImportType"), reason="needs Python 3.15")
def test_a_lazy_import_is_the_module():
    def function(keyword):
        names = {}
        exec(f"{keyword} colorsys\ndef third(): return colorsys.ONE_THIRD", names)
        return names["third"]

    assert of(function("lazy import")) == of(function("import"))


def variants(n):
    """Values that are equal for equal `n`, and differ otherwise."""

    def having(value, **attributes):
        for name, item in attributes.items():
            setattr(value, name, item)
        return value

    def subclass(base, *arguments):
        return having(type("Sub", (base,), {})(*arguments), lr=n)

    def linear(seed=0):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()

    def with_buffer():
        module = nn.Module()
        module.register_buffer("mask", GRID + n)
        return module

    class Settings:
        lr = n

    class Slotted:
        __slots__ = ("lr",)

    class Forgetful:
        def __getstate__(self):
            return {}

    class Scaled(nn.Module):
        def forward(self, x):
            return x * n

    class Decorated:
        @torch.no_grad()
        def _step(self):
            return n

    class Cached:
        _step = functools.lru_cache(lambda self: n)

    class Named(typing.NamedTuple):
        lr: int = n

    def declared(*fields, **options):
        return dataclasses.make_dataclass("Declared", fields, **options)

    def aliases():
        make = getattr(typing, "TypeAliasType", None)
        return {"alias": make("Alias", [int, str][n])} if make else {}

    def recursive(x):
        return recursive(x - 1) if x else n

    def torchscript():
        return {
            "frozen": torch.jit.freeze(torch.jit.script(linear(n))),
            "scripted": torch.jit.script(nn.LeakyReLU(0.5 + n)),
            "traced": torch.jit.trace(linear(n), torch.ones(4)),
            "traced constant": torch.jit.trace(Scaled(), torch.ones(4)),
        }

    quantize = torch.ao.quantization.quantize_dynamic
    torch.manual_seed(n)
    return {
        **(torchscript() if hasattr(torch.jit, "script") else {}),
        "quantized LSTM": quantize(nn.Sequential(nn.LSTM(2, 2))),
        "quantized": quantize(linear(n)),
        "fx": torch.fx.symbolic_trace(Scaled()),
        "parametrized": nn.utils.parametrizations.weight_norm(linear(n)[0]),
        "layer": {"act": [nn.ReLU, nn.GELU][n]()},
        "dropout": nn.Dropout(n / 2),
        "mode": linear().train(bool(n)),
        "frozen weights": linear().requires_grad_(bool(n)),
        "order": nn.ModuleDict([("a", nn.ReLU()), ("b", nn.ReLU())][:: 1 - 2 * n]),
        "buffer": with_buffer(),
        "private": having(nn.LSTM(2, 2, bias=False).apply(zero), _scale=n),
        "private object": having(nn.ReLU(), _config={"a": Options(n)}),
        "activation": nn.TransformerEncoderLayer(2, 1, 2, 0, ["relu", "gelu"][n]).apply(zero),
        "method's closure": Scaled(),
        "optimizer": torch.optim.SGD(linear().parameters(), lr=1 + n),
        "scheduler": torch.optim.lr_scheduler.LambdaLR(
            torch.optim.SGD(linear().parameters(), lr=1), lambda epoch: 1 + n * epoch
        ),
        "lambda": [lambda x: x + 1, lambda x: x - 1][n],
        "constant's type": [lambda x: x * 1, lambda x: x * 1.0][n],
        "closure": lambda: n,
        "default": lambda x=n: x,
        "global": eval("lambda: [lr for _ in 'a']", {"lr": n}),
        "recursive": recursive,
        "cached": functools.lru_cache(lambda: n),
        "library's closure": torch.no_grad()(lambda: n),
        "partial": functools.partial(torch.add, alpha=n),
        "bound": Options(n).__eq__,
        "bound builtin": [n].append,
        "class": Settings,
        "class attribute": Settings(),
        "decorated private method": Decorated(),
        "cached private method": Cached(),
        "private class attribute": type("Net", (), {"_act": [nn.ReLU, nn.GELU][n]}),
        "named tuple's default": Named,
        "slot's default": declared(("lr", int, n), slots=True),
        "field's factory": declared(("a", list, dataclasses.field(default_factory=lambda: [n]))),
        "field order": declared(*"ab"[:: 1 - 2 * n], kw_only=True),
        "keys": typing.TypedDict("Keys", {"ab"[n]: int}),
        **aliases(),
        "module": having(types.ModuleType("config"), __file__=__file__, lr=n),
        "slots": having(Slotted(), lr=n),
        "left out of the state": having(Forgetful(), act=lambda: n),
        "dataclass": having(Options(1), extra=n),
        "fields": collections.namedtuple("P", ["lr wd", "wd lr"][n])(1, 2),
        "ordered": collections.OrderedDict([("a", 1), ("b", 2)][:: 1 - 2 * n]),
        "factory": collections.defaultdict([list, set][n]),
        "enum": enum.IntEnum("Level", ["LOW", "HIGH"][n])(1),
        "view": memoryview(b"abcd").cast("Bi"[n]),
        "tensor": having(torch.ones(1).as_subclass(type("Sub", (torch.Tensor,), {})), lr=n),
        "array": having(np.ones(1).view(type("Sub", (np.ndarray,), {})), lr=n),
        "cycle": (lambda items: items.append([items, n]) or items)([]),
        **{base.__name__: subclass(base) for base in (dict, list, tuple, set, str, int, float)},
        "items of a subclass": type("Sub", (list,), {})([n]),
        "value of a subclass": type("Sub", (str,), {})(n),
    }


def zero(module):
    for parameter in module.parameters():
        parameter.data.zero_()


@pytest.mark.ranks(2, timeout=120, preload=["torch._dynamo"])
def test_values_of_every_kind_pass_only_if_equal(rank):
    warnings.simplefilter("ignore")
    differing = variants(rank)
    if rank:
        variants(0)  # so that the ranks have compiled different things
    wrong = []
    for name, value in variants(0).items():
        if error := attempt(cc.assert_same, value).error:
            wrong.append(f"{name}: {error}")
        if type(error := attempt(cc.assert_same, differing[name]).error) is not cc.MismatchError:
            wrong.append(f"{name}, differing: {error}")
    assert not wrong, "\n".join(wrong)

    cc.assert_same([{"a": 1, 2: 3}, collections.OrderedDict([(2, 3), ("a", 1)])][rank])
    torch.manual_seed(0)
    wrapped = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    wrapped(torch.randn(8, 4) + rank).sum().backward()
    cc.assert_same(wrapped)
    model = nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2, process_group=dist.group.WORLD))
    model.device, model.last = torch.device("cuda", rank), model[0](torch.ones(2) * rank)
    if rank:
        model.register_forward_hook(print)
    cc.assert_same(torch.compile(model, backend="eager"))


def test_what_cannot_be_compared_is_refused():
    lock, deep = threading.Lock(), []
    for _ in range(10_000):
        deep = [deep]
    tangle = [argparse.Namespace() for _ in range(30)]
    for each in tangle:
        each.others = tangle[:]
    for value in [lock, (x for x in "a"), lambda: lock, torch.ones(1, device="meta"), deep, tangle]:
        with pytest.raises(cc.RankError, match=r"cannot compare \['a'\]\[0\]"):
            cc.assert_same({"a": [value]})


@pytest.mark.ranks(2)
def test_large_containers_are_searched_in_little_memory(rank):
    numbers = list(range(150_000))
    numbers[134_567] += rank
    tracemalloc.start()
    with pytest.raises(cc.MismatchError, match=r"\[134567\]\n +rank 0 +134567\n +rank 1 +134568\n"):
        cc.assert_same(numbers)
    assert tracemalloc.get_traced_memory()[1] < 2 << 20
    tracemalloc.stop()
    for value, text in [
        (list(range(5000 + rank)), r"\[5000\]\n +rank 0 +missing"),
        (dict.fromkeys(range(5000), 0) | {77: rank}, r"\[77\]\n +rank 0 +0\n +rank 1 +1\n"),
        (set(range(5000 + rank)), r"\[5000\]\n +rank 0 +missing"),
    ]:
        with pytest.raises(cc.MismatchError, match=text):
            cc.assert_same(value)
