"""Importing the files, folders and streams that people have."""

import gzip
import io
import json
import logging
import os
import subprocess

import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
import zstandard
from PIL import Image
from support import TQLITE, cli, in_child, memory

import tqlite

ROWS = [{"id": f"00{n}", "text": f'caf\u00e9, "{n}"\nmore', "score": n + 0.5} for n in range(3)]
CSV = "id,text,score\n" + "".join(f'00{n},"caf\u00e9, ""{n}""\nmore",{n + 0.5}\n' for n in range(3))
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def parquet(rows, **options):
    file = io.BytesIO()
    table = pyarrow.table(rows) if isinstance(rows, dict) else pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, file, **options)
    return file.getvalue()


def saved(file, data):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data.encode() if isinstance(data, str) else data)
    return file


def stored(store, partition="p"):
    """The fields of each key, as JSON has them."""
    return {sample.key: sample.as_json()["fields"] for sample in store.scan(partition)}


def by_id(rows):
    return {row["id"]: {name: row[name] for name in row if name != "id"} for row in rows}


def dtype(store, key, field):
    return store.kv_batch_get([key], "p", [field])[field].dtype


def picture(format, colour=(200, 30, 30)):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, format)
    return file.getvalue()


FILES = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "frame.json": pandas.DataFrame(ROWS).to_json(),
    "split.json": pandas.DataFrame(ROWS).to_json(orient="split"),
    "by_index.json": pandas.DataFrame(ROWS).to_json(orient="index"),
    "rows.csv": CSV,
    "excel.csv": "\ufeff" + CSV.replace("5\n", "5\r\n").replace("re\n", "re\r\n") + ",,\r\n\r\n",
    "german.csv": pandas.DataFrame(ROWS).to_csv(sep=";", decimal=",", index=False),
    "rows.tsv": pandas.DataFrame(ROWS).to_csv(sep="\t", index=False),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.csv.zst": b"".join(zstandard.compress(half.encode()) for half in (CSV[:20], CSV[20:])),
    "rows.parquet": parquet(ROWS),
    "rows.parquet.gz": gzip.compress(parquet(ROWS)),
    "no_ending": parquet(ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_samples(store, tmp_path, name):
    assert store.import_from(saved(tmp_path / name, FILES[name]), "p", key="id") == 3
    assert stored(store) == by_id(ROWS)
    assert dtype(store, "000", "score") == torch.float64


BAD_FILES = {
    "cut.jsonl.gz": (FILES["rows.jsonl.gz"][:-9], "cannot be decompressed"),
    "cut.jsonl.zst": (zstandard.compress(LINES.encode())[:-3], "cannot be decompressed"),
    "cut.json": (json.dumps(ROWS)[:-1], "does not end"),
    "cut.parquet": (parquet(ROWS)[:-9], "not a sound Parquet file"),
    "wide.jsonl": (LINES.encode("utf-16"), "UTF-8"),
    "wide.csv": (CSV.encode("utf-16"), "UTF-8"),
    "latin.csv": (CSV.encode("latin-1"), "UTF-8"),
    "short.csv": (CSV + "9,x\n", "Expected 3 columns"),
    "twice.csv": ("id,a,a\n1,2,3\n", "several columns named 'a'"),
    "again.jsonl": (LINES + LINES, "line 4: key '000' is a duplicate of line 1"),
    "keyless.csv": (CSV + ",x,1\n", "row 4: its key"),
    "notes.txt": ("some words", "cannot tell the format"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_among_good_ones_is_named_and_nothing_arrives(store, tmp_path, name):
    data, cause = BAD_FILES[name]
    files = [saved(tmp_path / "good.jsonl", '{"id": "good"}'), saved(tmp_path / name, data)]
    with pytest.raises(tqlite.TqliteError, match=f"{name}.*{cause}|{cause}.*{name}"):
        store.import_from(files, "p", key="id")
    assert store.partitions() == {}


@pytest.mark.parametrize("source", ["shards", "shards/*/*.parquet", "shards/**/*.parquet"])
def test_shards_are_numbered_on_and_hive_folders_are_columns(store, tmp_path, source):
    for year in (9, 10):
        for shard in (2, 10):
            file = tmp_path / "shards" / f"year={year}" / f"part-{shard}.parquet"
            saved(file, parquet({"shard": [shard] * 2}))
    saved(tmp_path / "shards" / "_SUCCESS", "")
    assert store.import_from(tmp_path / source, "p") == 8
    expected = [{"year": year, "shard": shard} for year in (9, 10) for shard in (2, 2, 10, 10)]
    assert stored(store) == {str(number): row for number, row in enumerate(expected)}


def test_a_column_has_one_type_in_all_rows_and_shards(store, tmp_path):
    first = [{"id": "a", "ids": [], "reward": 1, "odd": [1, 2], "big": 2**60 + 1}]
    second = [{"id": "b", "ids": [7], "reward": 0.5, "odd": [1, "x"], "big": 0.5}]
    files = [
        saved(tmp_path / f"{n}.json", json.dumps(rows)) for n, rows in enumerate([first, second])
    ]
    store.import_from(files, "p", key="id")
    assert stored(store) == by_id(first + second)
    batch = store.kv_batch_get(["a", "b"], "p")
    assert (batch["ids"].dtype, batch["reward"].dtype) == (torch.int64, torch.float64)
    assert list(batch["odd"]) == [[1, 2], [1, "x"]]

    store.import_from(saved(tmp_path / "later.jsonl", '{"id": "c", "reward": 2}'), "p", key="id")
    assert dtype(store, "c", "reward") == torch.float64
    with pytest.raises(tqlite.InvalidInputError, match=r"'ids'.*partition has that field"):
        store.import_from(saved(tmp_path / "no.jsonl", '{"id": "d", "ids": "x"}'), "p", key="id")

    files = [saved(tmp_path / f"{x}.parquet", parquet({"x": [x]})) for x in (1, "one")]
    with pytest.raises(tqlite.InvalidInputError, match=r"'x' holds int64 in .*1\.parquet"):
        store.import_from(files, "q")


@pytest.mark.parametrize(("number", "wanted"), [(70000, "float16"), (300, "uint8"), (0.5, "int32")])
def test_a_number_that_its_dtype_cannot_hold_is_refused(store, tmp_path, number, wanted):
    file = saved(tmp_path / "x.parquet", parquet({"x": [[1], [2], [number]]}))
    with pytest.raises(tqlite.InvalidInputError, match=f"row 3: column 'x'.*{number}"):
        store.import_from(file, "p", dtypes={"x": wanted})


def test_keys_may_be_nested_or_whole_floats_or_an_index(store, tmp_path):
    nested = parquet({"info": [{"n": 7, "split": "test"}], "x": [1]})
    store.import_from(saved(tmp_path / "a.parquet", nested), "a", key="info.n", tags="info.split")
    assert store.kv_list("a") == {"a": {"7": {"split": "test"}}}
    store.import_from(pandas.DataFrame({"id": [1.0, 2.0], "x": [1, 2]}), "b", key="id")
    assert list(stored(store, "b")) == ["1", "2"]
    pandas.DataFrame({"x": [1, 2]}, pandas.Index(["u", "v"], name="uid")).to_parquet(tmp_path / "c")
    store.import_from(tmp_path / "c", "c", key="uid")
    assert stored(store, "c") == {"u": {"x": 1}, "v": {"x": 2}}


def test_pandas_index_and_types_are_read_as_it_means_them(store, tmp_path):
    frame = pandas.DataFrame(
        {
            "kind": pandas.Categorical(["a", "b"]),
            "count": pandas.array([2**60 + 1, None], "Int64"),
            "month": pandas.period_range("2020-01", periods=2, freq="M"),
            "day": pandas.to_datetime(["2020-01-02", None]),
        },
        index=pandas.RangeIndex(5, 7),
    )
    frame.to_parquet(tmp_path / "frame.parquet")
    store.import_from(tmp_path / "frame.parquet", "p")
    first = {"count": 2**60 + 1, "day": "2020-01-02T00:00:00"}
    assert stored(store) == {
        "0": {"index": 5, "kind": "a", "month": "2020-01", **first},
        "1": {"index": 6, "kind": "b", "month": "2020-02"},
    }


def test_arrow_streams_and_files(store, tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.feather.write_feather(table, tmp_path / "rows.feather")
    sources = [table, table.to_reader(1), pandas.DataFrame(ROWS), tmp_path / "rows.feather"]
    for number, source in enumerate(sources):
        store.import_from(source, f"p{number}", key="id")
        assert stored(store, f"p{number}") == by_id(ROWS)
    with pytest.raises(TypeError, match="must be a path"):
        store.import_from(7, "p")


def test_text_that_is_held_as_views_as_polars_has_it(store):
    view, long = pyarrow.string_view(), "longer than a view holds in itself"
    chat = pyarrow.large_list(pyarrow.struct({"role": view}))
    columns = {
        "key": pyarrow.array(["a", "b"], view),
        "text": pyarrow.array([long, None], view),
        "kind": pyarrow.DictionaryArray.from_arrays([0, 0], pyarrow.array(["x"], view)),
        "chat": pyarrow.array([None, [{"role": long}]], chat),
    }
    store.import_from(pyarrow.table(columns), "p")
    assert stored(store) == {
        "a": {"text": long, "kind": "x"},
        "b": {"kind": "x", "chat": [{"role": long}]},
    }


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_pipes_carry_samples_in_and_out(store, path, tmp_path, name):
    def shell(*args, **options):
        return subprocess.run([*TQLITE, *args], capture_output=True, cwd=tmp_path, **options)

    importing = ["import", path, name, "--partition", "p", "--key", "id"]
    assert b"is empty" in shell(*importing, input=b"").stderr
    shell(*importing, input=FILES["rows.jsonl.gz"], check=True)
    exported = shell("export", path, "-o", "-", check=True).stdout
    assert {row["key"]: row["fields"] for row in map(json.loads, exported.splitlines())} == by_id(
        ROWS
    )
    assert os.listdir(tmp_path) == ["store"]


def test_a_page_with_a_wrong_checksum_is_refused(store, tmp_path):
    data = parquet({"x": ["an ordinary text"]}, compression="none", write_page_checksum=True)
    file = saved(tmp_path / "x.parquet", data.replace(b"ordinary", b"ordinarz", 1))
    with pytest.raises(tqlite.InvalidInputError, match="checksum"):
        store.import_from(file, "p")


def test_one_large_value_repeated_takes_bounded_memory(path, tmp_path):
    rows = pyarrow.DictionaryArray.from_arrays([0] * 600, ["x" * 1_000_000])
    file = saved(tmp_path / "x.parquet", parquet({"x": rows}, store_schema=False))

    def growth():
        with tqlite.open(path, sync=False) as store:
            sizes = [memory()]
            assert store.import_from(file, "p", progress=lambda *_: sizes.append(memory())) == 600
        return max(sizes) - sizes[0]

    assert in_child(growth) < 250 << 20


def test_nothing_stored_is_replaced_unless_forced(store, path, tmp_path, caplog):
    with tqlite.open(tmp_path / "other") as other:
        other.kv_batch_put(["a", "b"], "p", {"x": torch.tensor([1, 2])})
    store.kv_batch_put(["a", "c"], "p", {"x": torch.tensor([8, 9])})
    assert "--force" in cli("import", path, tmp_path / "other", status=1).output
    assert stored(store) == {"a": {"x": 8}, "c": {"x": 9}}
    with caplog.at_level(logging.WARNING):
        cli("import", path, tmp_path / "other", "--force")
    assert "of 1 samples" in caplog.text
    store.import_from(saved(tmp_path / "more.csv", "key,y\na,5\n"), "p")
    assert stored(store) == {"a": {"x": 1, "y": 5}, "b": {"x": 2}, "c": {"x": 9}}


def test_a_folder_of_images_keeps_each_files_bytes(store, tmp_path):
    files = {"cat/1.jpg": picture("JPEG"), "dog/1.png": picture("PNG", (0, 0, 9))}
    for name, data in files.items():
        saved(tmp_path / "pets" / name, data)
    store.import_from(tmp_path / "pets", "p")
    batch = store.kv_batch_get(list(files), "p")
    assert list(batch["label"]) == ["cat", "dog"]
    for image, data in zip(batch["image"], files.values(), strict=True):
        assert np.array_equal(image, Image.open(io.BytesIO(data)))
    assert [each.fields["image"].data for each in store.scan("p")] == list(files.values())

    saved(tmp_path / "pets" / "metadata.csv", "file_name,caption\ndog/1.png,a dog\n")
    store.import_from(tmp_path / "pets", "q")
    assert stored(store, "q") == {"dog/1.png": {"caption": "a dog", "image": "<image RGB 40x30>"}}
    saved(tmp_path / "pets" / "dog" / "1.png", picture("PNG")[:60])
    with pytest.raises(tqlite.InvalidInputError, match=r"1\.png: the image cannot be decoded"):
        store.import_from(tmp_path / "pets", "r")


def test_a_prompt_file_survives_the_round_trip_with_its_schema(store, tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{n} + 1?"}] * (n + 1),
            "reward_model": {"style": "rule", "ground_truth": str(n + 1)},
            "extra_info": {"index": n, "hint": None if n else "add", "weights": [0.5] * n},
        }
        for n in range(3)
    ]
    store.import_from(saved(tmp_path / "in.parquet", parquet(rows)), "p")
    store.export_to(tmp_path / "out.parquet")
    before = pyarrow.parquet.read_table(tmp_path / "in.parquet")
    after = pyarrow.parquet.read_table(tmp_path / "out.parquet", columns=before.column_names)
    assert after.equals(before)


def test_edits_to_an_export_arrive(store, tmp_path):
    fields = {"x": torch.tensor([[1, 2], [3, 4]], dtype=torch.int16), "pair": [(1, 2), (3, 4)]}
    store.kv_batch_put(["a", "b"], "p", fields | {"gone": ["g", "h"]}, [{"step": 1}, {"step": 2}])
    store.export_to(tmp_path / "out.parquet")
    frame = pandas.read_parquet(tmp_path / "out.parquet").drop(columns="gone")
    frame = frame.assign(x=[[1, 2], [9]], pair=[[1, 2], [5, 6]], tag_step=[1, 7], judge=[0.5, 1])
    frame.assign(tag_ok=[True, False]).to_parquet(tmp_path / "edited.parquet")

    store.export_to(tmp_path / "out.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    lines[0]["tag"]["ok"], lines[1]["tag"] = True, {"step": 7, "ok": False}
    lines[1]["fields"] |= {"x": [9], "pair": [5, 6]}
    for line, judge in zip(lines, [0.5, 1], strict=True):
        del line["fields"]["gone"]
        line["fields"]["judge"] = judge
    saved(tmp_path / "edited.jsonl", "\n".join(map(json.dumps, lines)))

    for name in ("edited.parquet", "edited.jsonl"):
        store.import_from(tmp_path / name, name)
        assert stored(store, name) == {
            "a": {"x": [1, 2], "pair": [1, 2], "judge": 0.5},
            "b": {"x": [9], "pair": [5, 6], "judge": 1.0},
        }
        tags = {"a": {"step": 1, "ok": True}, "b": {"step": 7, "ok": False}}
        assert store.kv_list(name) == {name: tags}
        batch = store.kv_batch_get(["a", "b"], name)
        assert batch["x"].dtype == torch.int16
        assert list(batch["pair"]) == [(1, 2), [5, 6]]


def test_a_parquet_export_of_the_first_release_imports(store, tmp_path):
    types = [
        {"name": ["e"], "dtype": "float32", "itemsize": 4, "shape": [0, 2], "json": False},
        {"name": ["o"], "dtype": "object", "json": True},
        {"name": ["x"], "dtype": "bfloat16", "itemsize": 2, "shape": [1], "json": False},
    ]
    types = [entry | {"column": entry["name"][0]} for entry in types]
    note = json.dumps({"tag": {"s": 1}, "types": types, "cleared": False})
    row = {"partition": "p", "key": "a", "e": [], "o": '{"a": 1}', "x": [1.0], "tag_s": 1}
    store.import_from(saved(tmp_path / "old.parquet", parquet([row | {"_tqlite": note}])))
    [sample] = store.scan("p")
    assert (sample.tag, sample.fields["o"], sample.fields["e"].shape) == (
        {"s": 1},
        {"a": 1},
        (0, 2),
    )
    assert dtype(store, "a", "x") == torch.bfloat16
