"""`tqlite export` and `tqlite import`."""

import datetime
import json
import math
import os

import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from support import cli, cli_json, column, contents, same
from test_values import OBJECTS

import tqlite

TARGETS = ["out.jsonl", "out.parquet", "out"]


def read(path, **options):
    with tqlite.open(path, readonly=True, **options) as store:
        assert store.verify() == []
        return contents(store)


@pytest.mark.parametrize("target", TARGETS)
def test_export_then_import_returns_the_same_samples(path, tmp_path, target):
    dtypes = [
        torch.bool,
        torch.uint64,
        torch.int8,
        torch.float16,
        torch.bfloat16,
        torch.float8_e5m2,
        torch.complex64,
    ]
    with tqlite.open(path, allow_pickle=True) as store:
        store.kv_batch_put(list(map(str, range(len(OBJECTS)))), "objects", {"x": OBJECTS})
        for n in range(3):
            fields = {str(dtype): (torch.rand(n, 2, 3 - n) * 9).to(dtype) for dtype in dtypes} | {
                "key": "text",
                "tag_n": torch.tensor([math.inf]),
            }
            fields |= {
                "mixed": [
                    torch.ones(2),
                    torch.tensor([2**62 + 1]),
                    torch.ones(1, dtype=torch.int8),
                ][n],
                "none": torch.ones(2, 0, n),
            }
            store.kv_put(
                f"k{n}", "p", fields, {"n": [n, "one", None][n], "deep": {"a": [math.nan, 2**70]}}
            )
        store.kv_batch_put(
            ["k0"],
            "p",
            {
                "nested": {"a": torch.ones(1)},
                "image": [Image.new("P", (2, 3))],
                "date": [datetime.date.min],
            },
        )
        store.kv_put("tag only", "p", tag={"n": 1.5})
    cli("export", path, "--output", tmp_path / target)
    cli("import", tmp_path / "back", tmp_path / target)
    back, original = read(tmp_path / "back", allow_pickle=True), read(path, allow_pickle=True)
    assert list(back) == list(original)
    for key, sample in original.items():
        assert same(back[key], sample), key


@pytest.mark.parametrize("target", TARGETS)
def test_cleared_samples_travel_as_cleared_and_no_output_is_replaced_unasked(
    path, tmp_path, target
):
    with tqlite.open(path, keep_cleared=True) as store:
        for step in range(4):
            store.kv_clear("k", "p")
            store.kv_put("k", "p", {"x": step, "y": 0}, {"step": step})
    arguments = [
        "export",
        path,
        "p",
        "--cleared",
        "--where",
        "step > 0",
        "--field",
        "x",
        "--output",
        tmp_path / target,
    ]
    cli(*arguments)
    assert "--force" in cli(*arguments, status=1).stderr
    cli("import", tmp_path / "back", tmp_path / target, "--partition", "q")
    found = cli_json("get", tmp_path / "back", "q", "k", "--cleared")
    assert [(row["fields"], row["cleared"]) for row in found] == [
        ({"x": 1}, True),
        ({"x": 2}, True),
        ({"x": 3}, False),
    ]
    cli(*arguments, "--force")


def test_pandas_reads_the_parquet_as_it_is_and_may_filter_it(store, path, tmp_path):
    fields = {
        "ids": [torch.arange(1), torch.arange(2)],
        "r": torch.tensor([0.5, 1], dtype=torch.bfloat16),
        "text": ["a", "b"],
    }
    store.kv_batch_put(["a", "b"], "p", fields, [{"step": 1}, {"step": 2}])
    cli("export", path, "--output", tmp_path / "out.parquet")
    frame = pandas.read_parquet(tmp_path / "out.parquet")
    assert frame[["key", "r", "text", "tag_step"]].to_numpy().tolist() == [
        ["a", 0.5, "a", 1],
        ["b", 1, "b", 2],
    ]
    assert frame["ids"][1].tolist() == [0, 1]
    frame[frame.tag_step == 2].to_parquet(tmp_path / "some.parquet")
    cli("import", tmp_path / "back", tmp_path / "some.parquet")
    assert same(read(tmp_path / "back"), {("p", "b"): contents(store)["p", "b"]})


ROWS = [
    {
        "id": 7,
        "split": "train",
        "ids": [1, 2],
        "score": 1,
        "grid": [[1, 2]],
        "text": "é\u2028",
        "chat": [{"role": "user"}],
    },
    {
        "id": 8,
        "split": "val",
        "ids": [],
        "score": 0.5,
        "grid": [[3, 4], [5, 6]],
        "text": None,
        "chat": [],
    },
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
OPTIONS = ["--partition", "p", "--key", "id", "--tag", "split", "--dtype", "grid=int16"]


@pytest.mark.parametrize("form", ["plain", "bom", "crlf", "blank lines", "parquet"])
def test_users_own_files_however_they_were_saved(path, tmp_path, form):
    file = tmp_path / ("in.parquet" if form == "parquet" else "in.jsonl")
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file)
    else:
        file.write_bytes(
            (
                "\ufeff" * (form == "bom")
                + {"crlf": "\r\n", "blank lines": "\n \n\n"}.get(form, "\n").join(LINES)
            ).encode()
        )
    cli("import", path, file, *OPTIONS)
    expected = {}
    for row in ROWS:
        fields = (
            {"chat": row["chat"], "text": row["text"]} if row["text"] else {"chat": row["chat"]}
        )
        fields |= {
            name: torch.tensor(row[name], dtype=dtype)
            for name, dtype in (
                ("ids", torch.int64),
                ("score", torch.float64),
                ("grid", torch.int16),
            )
        }
        expected["p", str(row["id"])] = {"split": row["split"]}, fields
    assert same(read(path), expected)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 9,', "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"id": "\xe9"}', "UTF-8"),
        (b'{"text": "no key"}', "its key"),
        (b'{"id": 7}', "duplicate of line 1"),
        (b'{"id": 9, "grid": [[99999]]}', "int16"),
        (b'{"id": 9, "chat": ' + b"[" * 500 + b"]" * 500 + b"}", "nests"),
        (b'{"id": ' + b"[" * 100000, "nests too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_and_changes_nothing(store, path, tmp_path, line, cause):
    store.kv_put("7", "p", {"ids": "before"})
    filler = [json.dumps({"id": n, "ids": [n]}) for n in range(10, 5010)]
    (tmp_path / "in.jsonl").write_bytes("\n".join([*LINES, "", *filler, ""]).encode() + line)
    for target in (path, tmp_path / "new"):
        message = cli("import", target, tmp_path / "in.jsonl", *OPTIONS, status=1).stderr
        assert "line 5004" in message
        assert cause in message
    assert (store.kv_list(), column(store, "7", "p", "ids")) == ({"p": {"7": {}}}, ["before"])
    assert not os.path.exists(tmp_path / "new")


def test_rows_without_keys_are_numbered_and_never_replace_others(path, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"x": 1}\n\n{"x": 2}\n')
    assert "--partition" in cli("import", path, tmp_path / "in.jsonl", status=1).stderr
    cli("import", path, tmp_path / "in.jsonl", "--partition", "p")
    assert (
        "--key" in cli("import", path, tmp_path / "in.jsonl", "--partition", "p", status=1).stderr
    )
    assert list(read(path)) == [("p", "0"), ("p", "1")]
