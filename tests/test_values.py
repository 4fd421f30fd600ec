"""Every kind of value and tag comes back as it went in, or is refused by name."""

import builtins
import collections
import datetime
import decimal
import io
import math
import pathlib
import time
import uuid
import warnings
import zoneinfo

import numpy as np
import pytest
import tensordict
import torch
from PIL import Image, PngImagePlugin
from support import Verdict, cli, cli_json, column, jagged, python, rows, same
from tensordict import NonTensorData, TensorDict

import tqlite
from tqlite.values import objects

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

Point = collections.namedtuple("Point", "x y")
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
EVERYDAY = [
    datetime.date(2020, 1, 2),
    datetime.time(1, 2, 3, 4, datetime.timezone(datetime.timedelta(hours=-3), "name")),
    datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
    datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=PARIS),
    datetime.timedelta(-1, 2, 3),
    uuid.UUID(int=7),
    decimal.Decimal("1.10"),
    pathlib.Path("a/b"),
    pathlib.PureWindowsPath("c:/a"),
    collections.OrderedDict(b=1, a=[2]),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, b"2"], 5),
    collections.ChainMap({"a": 1}, {"a": 2}),
    collections.UserDict(a=1),
    collections.UserList([1]),
    collections.UserString("a"),
    Point(1, [2]),
    bytearray(b"ab"),
    frozenset([1]),
    torch.Size([2, 3]),
    torch.bfloat16,
    np.dtype(">f4"),
    {torch.float32: {uuid.UUID(int=1)}},
]
if FROZENDICT := getattr(builtins, "frozendict", None):
    OBJECTS += [FROZENDICT(a=[1], b=FROZENDICT({2: 3})), {FROZENDICT(a=1): "as a key"}]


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
    value = {"verdict": Verdict.RIGHT}
    with pytest.raises(tqlite.PickleNotAllowedError, match=r"support\.Verdict.*allow_pickle=True"):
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


def test_everyday_values_need_no_pickle(store, path, tmp_path):
    keys = list(map(str, range(len(EVERYDAY))))
    store.kv_batch_put(keys, "p", {"x": [{"in": value} for value in EVERYDAY], "y": EVERYDAY})
    cli("export", path, "--output", tmp_path / "all.jsonl")
    cli("import", path, tmp_path / "all.jsonl", "--partition", "again")
    for partition in ("p", "again"):
        assert repr([row["in"] for row in column(store, keys, partition, "x")]) == repr(EVERYDAY)
        assert list(map(type, column(store, keys, partition, "y"))) == list(map(type, EVERYDAY))
    shown = cli("get", path, "p", *keys, "--field", "y").stdout
    assert all(text in shown for text in ("2020-01-02", "torch.bfloat16", "(1, [2])", "1.10"))


@pytest.mark.slow
def test_a_named_tuple_whose_class_is_not_imported_imports_nothing(store, path):
    store.kv_put("k", "p", {"x": Point(1, 2)})
    code = """
        import pickle, sys, tqlite
        [point] = tqlite.open(sys.argv[1]).kv_batch_get("k", "p").get("x").tolist()
        print(pickle.loads(pickle.dumps(point)), "test_values" in sys.modules)
    """
    assert python(code, path) == "Point(x=1, y=2) False\n"


def test_signed_pickles_open_for_their_user_alone(store, path, tmp_path, monkeypatch):
    endless = []
    endless.append(endless)
    odd = {"endless": endless, "call": lambda: 7, "sparse": torch.eye(2).to_sparse()}
    with tqlite.open(path, sign_pickles=True) as signing:
        signing.kv_put("k", "p", {"x": Verdict.RIGHT, "nested": {"in": jagged([torch.ones(2)])}})
        signing.kv_put("k", "p", odd)
    got = {name: rows.tolist()[0] for name, rows in store.kv_batch_get("k", "p").items()}
    assert (got["x"], got["call"](), got["nested"]["in"].is_nested) == (Verdict.RIGHT, 7, True)
    assert got["endless"][0] is got["endless"]
    assert same(got["sparse"].to_dense(), torch.eye(2))

    for other_key in (None, b"k" * 32):
        key_file = tmp_path / f"key-{bool(other_key)}"
        monkeypatch.setenv("TQLITE_KEY_FILE", str(key_file))
        if other_key:
            key_file.touch(0o600)
            key_file.write_bytes(other_key)
        with pytest.raises(tqlite.PickleNotAllowedError, match=r"'x'.*not signed with your key"):
            store.kv_batch_get("k", "p", "x")


def test_a_key_that_others_can_read_signs_nothing(path, tmp_path, monkeypatch):
    (tmp_path / "key").write_bytes(b"k" * 32)
    (tmp_path / "key").chmod(0o644)
    monkeypatch.setenv("TQLITE_KEY_FILE", str(tmp_path / "key"))
    with tqlite.open(path, sign_pickles=True) as store, pytest.raises(OSError, match="chmod 600"):
        store.kv_put("k", "p", {"x": Verdict.RIGHT})


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file)


def test_an_image_keeps_all_of_its_info(store):
    text, image = PngImagePlugin.PngInfo(), Image.new("RGB", (2, 2))
    text.add_itxt("title", "größe")
    images = [saved(image, "PNG", pnginfo=text), saved(image, "TIFF", dpi=(72, 72)), image]
    image.info["boxes"] = [{"x": 1}]
    store.kv_put("k", "p", {"x": images})
    assert [got.info for got in column(store, "k", "p", "x")[0]] == [own.info for own in images]
    image.info["verdict"] = Verdict.RIGHT
    with pytest.raises(tqlite.PickleNotAllowedError, match="Verdict"):
        store.kv_put("k", "p", {"x": image})


@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF", "WEBP"])
def test_an_image_with_frames_is_stored_whole_or_refused(store, kind):
    first, *others = [Image.new("RGB", (4, 4), color) for color in ("red", "blue", "white")]
    film = saved(first, kind, save_all=True, append_images=others, lossless=True)
    film.seek(1)
    store.kv_put("k", "p", {"x": film})
    [got] = column(store, "k", "p", "x")
    assert (got.n_frames, got.convert("RGB").getpixel((0, 0))) == (3, (0, 0, 255))
    got.paste(got.convert("L").convert(got.mode))
    with pytest.raises(TypeError, match=r"'x'.*3 frames"):
        store.kv_put("k", "p", {"x": got})


def test_an_unchanged_image_keeps_its_file_and_a_changed_one_its_pixels(store, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8)
    Image.fromarray(noise).resize((200, 100)).save(file := tmp_path / "a.jpg")
    changes = {
        "opened": lambda image: None,
        "decoded": lambda image: image.load(),
        "drawn on": lambda image: image.putpixel((0, 0), (1, 2, 3)),
        "drafted": lambda image: image.draft("L", (50, 25)),
        "noted": lambda image: image.info.update(label=3),
    }
    for key, change in changes.items():
        with Image.open(file) as image:
            change(image)
            store.kv_put(key, "p", {"x": image})
            [got] = column(store, key, "p", "x")
            assert (got.mode, got.info, got.tobytes()) == (image.mode, image.info, image.tobytes())
    store.kv_put("put again", "p", {"x": column(store, "opened", "p", "x")[0]})
    kept = [each.key for each in store.scan("p") if each.fields["x"].data == file.read_bytes()]
    assert kept == ["opened", "decoded", "put again"]
    with pytest.raises(ValueError, match=r"'x'.*cannot be decoded"):
        store.kv_put("cut", "p", {"x": Image.open(io.BytesIO(file.read_bytes()[:-500]))})


def test_everyday_values_in_tags_come_back_equal(store):
    tags = [{"n": n, "x": value} for n, value in enumerate(EVERYDAY[:-4])]
    keys = list(map(str, range(len(tags))))
    assert store.kv_batch_put(keys, "p", tags=tags).tags == tags
    assert store.kv_put("0", "p", tag={"type": torch.int8}).tags == [tags[0] | {"type": torch.int8}]
    assert list(store.kv_list("p", where="n > 0")["p"].values()) == tags[1:]
    assert list(store.kv_list("p", where={"x": uuid.UUID(int=7)})["p"]) == ["5"]


@pytest.mark.parametrize("target", ["all.jsonl", "all.parquet", "other"])
def test_with_signed_pickles_a_tag_holds_anything(store, path, tmp_path, monkeypatch, target):
    tag = {"verdict": Verdict.RIGHT, "pair": (1, 2), 3: b"x", "ids": torch.arange(2), "step": 1}
    with tqlite.open(path, sign_pickles=True) as signing:
        signing.kv_batch_put(["a", "b"], "p", {"x": [1, 2]}, [tag, {"step": 2, "pair": [1, 2]}])
    store.kv_put("a", "p", tag={"more": None})
    assert same(store.kv_list()["p"]["a"], tag | {"more": None})
    for where in ("pair == (1, 2)", {"pair": [1, 2]}, {"pair": (1, 2)}, "ids > 0 or step"):
        assert list(store.kv_list(where=where)["p"]) == ["a", "b"]
    [batch] = store.dataset("p", tags=["step", "pair"], batch_size=2)
    assert (batch["step"].tolist(), batch["pair"]) == ([1, 2], [(1, 2), [1, 2]])
    [sample] = store.dataset("p", tags="verdict", where={"verdict": Verdict.RIGHT})
    assert sample["verdict"] is Verdict.RIGHT

    for command in (["ls"], ["get", "--limit", 1]):
        shown = cli_json(command[0], path, "p", *command[1:])[0]["tag"]
        assert (shown["ids"], shown["verdict"][:24]) == ([0, 1], "<pickled support.Verdict")
    assert [group["samples"] for group in cli_json("stats", path, "--by", "verdict")] == [1, 1]
    cli("export", path, "--output", tmp_path / target)
    cli("import", path, tmp_path / target, "--partition", "again")
    assert same(store.kv_list()["again"], store.kv_list()["p"])

    monkeypatch.setenv("TQLITE_KEY_FILE", str(tmp_path / "another-users-key"))
    with pytest.raises(tqlite.PickleNotAllowedError, match=r"tag.*Verdict"):
        store.kv_list()
    assert len(store.dataset("p", where="step == 1")) == 1


def test_large_tensors_in_objects_are_aligned_and_apart_wherever_their_rows_lie(store):
    def inputs(n):
        pixels = torch.rand(9000 + n, dtype=torch.float64)
        return {"x" * n: b"odd", "pixels": pixels, "array": np.arange(5000 + n), "n": torch.ones(n)}

    put = [inputs(1), inputs(2), {"no": "image"}, inputs(3), inputs(4)]
    store.kv_batch_put(list("abcde"), "p", {"inputs": put})
    for _ in range(2):  # Changing a result changes neither another row, nor the store.
        got = column(store, list("abcdea"), "p", "inputs")
        for row, expected in zip(got, [*put, put[0]], strict=True):
            assert same(row, expected)
            if "pixels" in row:
                assert row["pixels"].data_ptr() % 8 == 0 and row["array"].flags.aligned
                row["pixels"].zero_()
                row["array"].fill(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool, torch.uint16])
def test_many_short_rows_of_a_list_come_back_as_they_were(store, dtype):
    tables = [(torch.rand(n % 3, 4 + n) * 9).to(dtype) for n in range(20)]
    put = {
        "strided": [table.T.conj() for table in tables],
        "single": [torch.tensor(n).to(dtype) for n in range(20)],
        "whole": [2**62 - n for n in range(20)],
        "huge": [2**63 - n for n in range(20)],
    }
    keys = list(map(str, range(20)))
    store.kv_batch_put(keys, "p", put)
    for name, expected in put.items():
        assert all(same(column(store, key, "p", name), [expected[int(key)]]) for key in keys), name


def test_a_frozendict_is_read_and_put_again_by_any_python():
    text = b'{"$":"dict","v":[[{"$":"frozendict","v":[["a"],[1]]}],[2]]}'
    stored = b"x" + len(text).to_bytes(8, "little") + text
    [value] = objects.decode([memoryview(stored)])
    assert list(value.items()) == [({"a": 1}, 2)]
    assert objects.Encoder().encode(value) == stored


needs_packed = pytest.mark.skipif(not hasattr(tensordict, "Packed"), reason="tensordict has none")


def molecules(*counts):
    atoms = [
        TensorDict(pos=torch.rand(n, 3), kind={"mass": torch.rand(n)}, batch_size=[n])
        for n in counts
    ]
    return atoms, [TensorDict(atoms=tensordict.Packed(each)) for each in atoms]


@needs_packed
@pytest.mark.parametrize("counts", [(0, 2), (2, 0), (1, 1), (2, 4)])
@pytest.mark.parametrize("how", ["stacked", "lazy", "dict", "one by one"])
def test_packed_rows_stay_with_their_sample(store, counts, how):
    atoms, samples = molecules(*counts)
    if how == "one by one":
        for key, sample in zip("ab", samples, strict=True):
            store.kv_put(key, "p", sample)
    else:
        batch = tensordict.lazy_stack(samples) if how == "lazy" else torch.stack(samples)
        store.kv_batch_put(["a", "b"], "p", dict(batch.items()) if how == "dict" else batch)
    got = store.kv_batch_get(["a", "b"], "p")["atoms", "rows"]
    for name in ("pos", ("kind", "mass")):
        assert same(rows(got[name]), [each[name] for each in atoms])


@needs_packed
def test_packed_counts_that_would_be_lost_are_refused(store):
    batch = torch.stack(molecules(0, 2)[1])
    buffer = store.from_schema("sim", batch_size=[2])
    for put in (
        lambda: store.kv_put("a", "p", {"atoms": batch["atoms"]}),
        lambda: store.kv_batch_put(["a", "b"], "p", torch.stack([batch, batch])),
        lambda: store.kv_batch_put(["a"], "p", {"atoms": batch["atoms"]}),
        lambda: buffer.__setitem__(slice(None), batch),
    ):
        with pytest.raises(tqlite.InvalidInputError, match="Packed"):
            put()
    assert store.kv_list() == {}


def test_entries_that_are_not_batched_go_whole_to_every_sample(store):
    whole = {"u": tensordict.UnbatchedTensor(torch.arange(2)), "m": tensordict.MetaData("text")}
    batch = TensorDict(whole, [2])
    store.kv_batch_put(["a", "b"], "p", batch)
    store.kv_put("c", "p", batch[0])
    assert same(column(store, list("abc"), "p", "u"), [torch.arange(2)] * 3)
    assert column(store, list("abc"), "p", "m") == ["text"] * 3
    with pytest.raises(TypeError, match="'u'"):
        store.from_schema("sim", batch_size=[2])[:] = batch.select("u")


class Remote(torch.Tensor):
    """As a tensor on an accelerator is to a put. It counts the copies from there."""

    is_cpu, copies = False, 0

    def numpy(self):
        raise TypeError("it is not on the CPU")

    def cpu(self):
        Remote.copies += 1
        return self.as_subclass(torch.Tensor)


def test_neighbouring_rows_come_from_an_accelerator_in_one_copy(store, monkeypatch):
    monkeypatch.setattr(Remote, "copies", 0)
    given = [torch.rand(n, 2).T for n in range(10)] + [torch.arange(n) for n in range(10)]
    keys = list(map(str, range(21)))
    store.kv_batch_put(keys, "p", {"x": [*(row.as_subclass(Remote) for row in given), "text"]})
    assert Remote.copies == 2
    assert same(column(store, keys, "p", "x"), [*given, "text"])
