"""Every kind of value and tag comes back as it went in, or is refused by name."""

import collections
import datetime
import math
import time
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from support import column, jagged, same
from tensordict import NonTensorData, TensorDict

import tqlite

DTYPES = sorted(
    {
        d
        for d in vars(torch).values()
        if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")
    },
    key=str,
)

OBJECTS = [
    *(
        None,
        True,
        0,
        -(2**63),
        2**63,
        7**6000,
        -0.0,
        math.nan,
        math.inf,
        "",
        "é\0\ud800",
        b"",
        b"\xff",
    ),
    *(
        [],
        (),
        {},
        set(),
        (1, [2, {3}], {"a": (4,)}),
        {1: "a", (2, 3): None},
        {"$": "tuple", "v": []},
    ),
    {
        "pixels": torch.ones(2, 2, dtype=torch.bfloat16),
        "grid": [torch.tensor(3)],
        "none": torch.ones(0, 2),
    },
    *(
        np.arange(6).reshape(2, 3).T,
        np.zeros((0, 2)),
        np.array(1.5),
        np.float16(2),
        np.bool_(True),
        np.str_("x"),
    ),
    *(
        np.array(["a", "bc"]),
        np.arange(3, dtype=">i4"),
        np.datetime64("2020-01-02"),
        [np.int8(1), np.ones(2)],
    ),
    *(np.array([{"a": 1}, None], object), np.zeros(2, [("a", "i4"), ("b", "f8", (2,))])),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(store, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = torch.randint(
            0, 2 if dtype == torch.bool else 256, (12, 4 * dtype.itemsize), dtype=torch.uint8
        )
        keys = list(map(str, range(12)))
        store.kv_batch_put(keys, "p", {"x": data.view(dtype), "one": data.view(dtype)[:, 0]})
        got = store.kv_batch_get(keys[::-1], "p")
    assert (got["x"].dtype, got["one"].dtype) == (dtype, dtype)
    assert torch.equal(got["x"].values().view(torch.uint8), data.flip(0).flatten())
    assert torch.equal(got["one"].view(torch.uint8), data.flip(0)[:, : dtype.itemsize].flatten())


def test_tensors_may_be_views_empty_or_require_grad(store):
    base = torch.rand(4, 6, requires_grad=True)
    values = {
        "t": base.T,
        "step": base[::2, 1],
        "empty": base[:0],
        "wide": torch.ones(1).expand(5),
        "conj": torch.tensor([1 + 2j]).conj(),
    }
    store.kv_put("k", "p", values)
    store.kv_batch_put(["k"], "p", {"grad": jagged([torch.ones(2)]).requires_grad_()})
    for name, value in (values | {"grad": torch.ones(2)}).items():
        [got] = column(store, "k", "p", name)
        assert same(got, value)
        assert not got.requires_grad


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_tensors_come_back_on_the_cpu(store):
    data = torch.rand(2, 3)
    store.kv_batch_put(["a", "b"], "p", {"x": data.cuda(), "j": jagged(data).cuda()})
    assert same(column(store, ["a", "b"], "p", "x"), list(data))
    assert same(column(store, ["a", "b"], "p", "j"), list(data))


def test_objects_come_back_as_they_went_in(store):
    keys = list(map(str, range(len(OBJECTS))))
    store.kv_batch_put(keys, "p", {"x": OBJECTS})
    for key, got, value in zip(keys, column(store, keys, "p", "x"), OBJECTS, strict=True):
        assert same(got, value), key


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "F"])
def test_images_come_back(store, mode):
    image = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3) * 4)
    image = image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    store.kv_put("k", "p", {"x": {"images": [image]}})
    assert column(store, "k", "p", "x") == [{"images": [image]}]


def test_other_objects_need_allow_pickle_to_put_and_to_get(store, path):
    value = {"when": datetime.date(2020, 1, 2), "counts": collections.Counter("aa")}
    with pytest.raises(tqlite.PickleNotAllowedError, match=r"datetime\.date.*allow_pickle=True"):
        store.kv_put("k", "p", {"x": value})
    with tqlite.open(path, allow_pickle=True) as trusting:
        trusting.kv_put("k", "p", {"x": value, "plain": (1,)})
        assert same(column(trusting, "k", "p", "x"), [value])
    with pytest.raises(tqlite.PickleNotAllowedError, match=r"'x'.*'k'.*allow_pickle=True"):
        store.kv_batch_get("k", "p")
    assert column(store, "k", "p", "plain") == [(1,)]


def test_tags_are_json_values(store):
    tag = {
        "nan": math.nan,
        "inf": -math.inf,
        "big": 2**80,
        "nul": "a\0},{b",
        "np": np.float32(0.5),
        "t": torch.tensor(3),
        "pair": (1, [{}, {}]),
    }
    expected = tag | {"np": 0.5, "t": 3, "pair": [1, [{}, {}]]}
    assert same(store.kv_batch_put(["a", "b"], "p", tags=[tag, {}]).tags, [expected, {}])
    assert same(store.kv_list(), {"p": {"a": expected, "b": {}}})


@pytest.mark.parametrize(
    "value", [b"x", {1: 2}, {1}, torch.ones(2), np.ones(2), 1j, np.datetime64("2020")]
)
def test_what_json_would_alter_is_refused_by_name(store, value):
    with pytest.raises(TypeError, match="culprit"):
        store.kv_put("a", "p", tag={"fine": 1, "culprit": [value]})


def test_endless_and_exploding_values_are_refused_quickly(store):
    endless, exploding = [], [0]
    endless.append(endless)
    for _ in range(50):
        exploding = [exploding, exploding]
    started = time.process_time()
    for value in (endless, exploding):
        for arguments in ({"fields": {"x": value}}, {"tag": {"x": value}}):
            with pytest.raises(ValueError, match=r"'x'.*(nests|items)"):
                store.kv_put("a", "p", **arguments)
    assert time.process_time() - started < 30


@pytest.mark.parametrize(
    ("array", "second"),
    [
        (np.array(["one", "two"], object), "two"),
        (np.array(["one", "two"]), "two"),
        (np.array([[{"role": "user"}], [{"role": "tool"}, {}]], object), [{"role": "tool"}, {}]),
        (np.array([["a", "b"], ["c", "d"]]), np.array(["c", "d"])),
    ],
)
def test_an_array_of_objects_or_text_in_a_tensordict_is_a_column(store, array, second):
    batch = TensorDict({"m": array, "inner": {"m": array}}, [2])
    batch["all"] = NonTensorData(np.arange(2), batch_size=[2])
    store.kv_batch_put(["a", "b"], "p", batch)
    store.kv_put("c", "p", TensorDict({"m": array[1:]}, [1]))
    assert same(column(store, ["b", "c"], "p", "m"), [second, second])
    assert same(store.kv_batch_get("b", "p").get(("inner", "m")).tolist(), [second])
    assert same(column(store, "b", "p", "all"), [np.arange(2)])
