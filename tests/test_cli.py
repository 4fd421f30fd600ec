"""The commands that look at a store, and `clear`."""

import json
import math
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support import TQLITE, cli, cli_json, python
from test_values import DTYPES
from tokenizers import Tokenizer, models

import tqlite
from tqlite.values import dtypes

HOSTILE = "<script>alert(1)</script>\x1b[2J\x9b\u202e\r$\\frac{$"


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.fixture
def run(path):
    """Three steps of four rollouts, of which the first two steps were cleared and kept."""
    with tqlite.open(path, keep_cleared=True) as store:
        for step in range(3):
            keys = [f"r{n}" for n in range(4)]
            fields = {
                "ids": [torch.arange(1 + n) for n in range(4)],
                "reward": torch.tensor(
                    [0.5, step, -1, math.nan if step == 1 else 0.25], dtype=torch.bfloat16
                ),
                "text": [f"answer {step}.{n}\nsecond line" for n in range(4)],
            }
            store.kv_batch_put(keys, "train", fields, [{"step": step, "n": n} for n in range(4)])
            if step < 2:
                store.kv_clear(keys, "train")
    return path


def keys(*args):
    return [(row["tag"]["step"], row["key"]) for row in cli_json(*args)]


def test_ls_lists_partitions_and_samples(run):
    [partition] = cli_json("ls", run)
    assert (partition["samples"], partition["cleared_samples"], partition["fields"]) == (
        4,
        8,
        ["ids", "reward", "text"],
    )
    fields = {
        "ids": {"dtype": "int64", "shape": [2]},
        "reward": {"dtype": "bfloat16", "shape": []},
        "text": {"dtype": "object", "shape": None},
    }
    assert cli_json("ls", run, "train")[1] == {
        "key": "r1",
        "tag": {"step": 2, "n": 1},
        "fields": fields,
        "put_at": pytest.approx(time.time(), abs=300),
        "attempt": 0,
    }
    assert cli("ls", run, "train", "--limit", 1).stdout.split()[3:] == [
        "r0",
        "step=2",
        "n=0",
        "ids:int64[1]",
        "reward:bfloat16",
        "text:object",
    ]
    assert max(map(len, cli("ls", run, "train", env={"COLUMNS": "30"}).stdout.splitlines())) == 30


def test_ls_filters_sorts_and_limits(run):
    assert keys("ls", run, "train", "--cleared", "--where", "n == 1") == [
        (0, "r1"),
        (1, "r1"),
        (2, "r1"),
    ]
    assert keys("ls", run, "train", "--sort", "-n", "--limit", 2) == [(2, "r3"), (2, "r2")]
    assert keys("ls", run, "train", "--cleared", "--where", "step == 1", "--sort", "-reward") == [
        (1, f"r{n}") for n in (1, 0, 2, 3)
    ]
    assert keys("ls", run, "train", "--sort", "reward", "--limit", 1) == [(2, "r2")]
    assert "'nope'" in cli("ls", run, "train", "--sort", "nope", status=1).stderr


def test_ls_follows_and_is_quiet_when_the_pipe_closes(store, path):
    store.kv_put("old", "p", tag={})
    with subprocess.Popen(
        [*TQLITE, "ls", path, "p", "--follow", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert json.loads(process.stdout.readline())["key"] == "old"
        store.kv_put("new", "p", tag={})
        assert json.loads(process.stdout.readline())["key"] == "new"
        process.stdout.close()
        store.kv_put("unread", "p", tag={})
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_get_shows_values_exactly_or_summarised(run, path):
    assert cli_json("get", run, "train", "r1") == [
        {
            "key": "r1",
            "tag": {"step": 2, "n": 1},
            "fields": {"ids": [0, 1], "reward": 2.0, "text": "answer 2.1\nsecond line"},
            "put_at": pytest.approx(time.time(), abs=300),
            "attempt": 0,
        }
    ]
    assert keys("get", run, "train", "r1", "r0", "--cleared")[2:4] == [(2, "r1"), (0, "r0")]
    assert (
        "answer 1.2\n    | second line"
        in cli(
            "get",
            run,
            "train",
            "--cleared",
            "--where",
            "step == 1",
            "--sort",
            "reward",
            "--limit",
            1,
        ).stdout
    )
    with tqlite.open(path) as store:
        store.kv_put(
            "long",
            "other",
            {"x": torch.arange(9999), "s": "ab" * 9999, "o": {"in": [torch.ones(9999)]}},
        )
    assert len(cli("get", run, "other", "long").stdout) < 2600
    assert cli_json("get", run, "other", "long", "--field", "x")[0]["fields"] == {
        "x": list(range(9999))
    }


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_shows_the_numbers_that_torch_gives_it(store, path, tmp_path, dtype):
    """Or its bits, if torch gives it none. An export brings either back."""
    data = torch.arange(256).remainder(2 if dtype == torch.bool else 256).byte()
    values = data.view(dtype)
    store.kv_put("k", "p", {"x": values})
    try:
        numbers = values.to(torch.complex128) if dtype.is_complex else values
        numbers = torch.view_as_real(numbers) if dtype.is_complex else numbers
        expected = (numbers.double() if dtype.is_floating_point else numbers).tolist()
    except (NotImplementedError, RuntimeError, TypeError):
        expected = data.numpy().view(f"u{dtype.itemsize}").tolist()
    assert repr(cli_json("get", path, "p", "k")[0]["fields"]["x"]) == repr(expected)
    for name in ("all.jsonl", "all.parquet"):
        cli("export", path, "--output", tmp_path / name)
        cli("import", tmp_path / f"{name}.store", tmp_path / name)
        [again] = cli_json("get", tmp_path / f"{name}.store", "p", "k")
        assert repr(again["fields"]["x"]) == repr(expected)


def test_a_dtype_of_a_later_torch_is_not_shown_as_its_bits(store, path, monkeypatch):
    monkeypatch.delitem(dtypes._FLOAT8, "float8_e5m2")
    store.kv_put("k", "p", {"x": torch.ones(2, dtype=torch.float8_e5m2)})
    assert "'float8_e5m2' is unknown" in cli("get", path, "p", "k", status=1).stderr


def test_get_saves_files_and_shows_tokens_as_text(run, tmp_path):
    for name in ("out.pt", "out.npz"):
        cli("get", run, "train", "r1", "--output", tmp_path / name)
        assert (
            "--force"
            in cli("get", run, "train", "r0", "--output", tmp_path / name, status=1).stderr
        )
    assert torch.load(tmp_path / "out.pt")["r1"]["reward"].dtype == torch.bfloat16
    assert np.load(tmp_path / "out.npz")["r1/ids"].tolist() == [0, 1]
    Tokenizer(models.WordLevel({"to": 0, "be": 1, "or": 2}, "to")).save(
        str(tmp_path / "tokenizer.json")
    )
    assert (
        "to be or<1 not tokens>" in cli("get", run, "train", "r3", "--tokenizer", tmp_path).stdout
    )


def test_clear_says_how_many_and_asks(run):
    assert (
        "Remove 2 samples"
        in cli("clear", run, "train", "--where", "n < 2", input="n\n", status=1).stdout
    )
    assert "would remove 4" in cli("clear", run, "train", "--all", "--dry-run").stdout
    assert len(keys("ls", run, "train")) == 4
    cli("clear", run, "train", "--where", "n < 2", input="y\n")
    assert "'nope'" in cli("clear", run, "train", "r2", "nope", status=1).stderr
    assert keys("ls", run, "train") == [(2, "r3")]
    cli("clear", run, "train", "--all", "--yes")
    assert keys("ls", run, "train") == []


def test_compact_drops_kept_samples_and_info_counts_them(run):
    assert "dropped 4" in cli("compact", run, "--where", "step != 1").stdout
    [facts] = cli_json("info", run)
    assert (
        facts["samples"],
        facts["cleared_samples"],
        facts["dead_bytes"],
        facts["keep_cleared"],
    ) == (4, 4, 0, True)
    cli("compact", run, "--max-cleared", "0", "--compress")
    assert "0 samples kept" in cli("info", run).stdout


def test_stats_match_numpy(store, path):
    values = [torch.randn(n % 40) * 10 ** (n // 2000) for n in range(9000)]
    values[5][:3] = torch.tensor([math.nan, math.inf, -math.inf])
    store.kv_batch_put(
        list(map(str, range(9000))),
        "p",
        {"x": values},
        [{"step": n % 3, "kind": "ab"[n % 2], "n": n} for n in range(9000)],
    )
    [whole], finite = (
        cli_json("stats", path),
        np.ma.masked_invalid(torch.cat(values).double().numpy()).compressed(),
    )
    x, bins = whole["fields"]["x"], whole["fields"]["x"]["histogram"]
    assert [x[name] for name in ("min", "mean", "max", "std")] == pytest.approx(
        [finite.min(), finite.mean(), finite.max(), finite.std()]
    )
    assert (x["count"], x["nan"], x["inf"], x["lengths"]["max"]) == (9000, 1, 2, 39)
    assert (
        bins["counts"]
        == np.histogram(finite, bins["start"] + bins["width"] * np.arange(len(bins["counts"]) + 1))[
            0
        ].tolist()
    )
    assert whole["tags"]["kind"]["common"] == {"a": 4500, "b": 4500}
    groups = cli_json("stats", path, "p", "--by", "step")
    assert [group["fields"]["x"]["max"] for group in groups[:2]] == [
        torch.cat(values[step::3]).max().item() for step in range(2)
    ]
    assert cli("stats", path, "--by", "step", "--field", "n").stdout.splitlines()[2].split() == [
        "0",
        "3000",
        "4498",
    ]
    assert "█" in cli("stats", path).stdout


def test_stored_text_stays_text_and_pickles_stay_shut(path, tmp_path):
    with tqlite.open(path, allow_pickle=True) as store:
        for key in (HOSTILE, "other"):
            store.kv_put(
                key,
                HOSTILE,
                {HOSTILE: HOSTILE, "object": [Explosive()], "reward": 1},
                {HOSTILE: HOSTILE},
            )
        store.add_view(HOSTILE, HOSTILE)
        store.from_schema(HOSTILE, {HOSTILE: ([], torch.int8)}, batch_size=1)
    commands = [
        ["ls"],
        ["ls", HOSTILE],
        ["get", HOSTILE, HOSTILE],
        ["info"],
        ["stats"],
        ["stats", "--by", HOSTILE],
    ]
    output = "".join(
        cli(name, path, *rest, *flag, color=True).output
        for name, *rest in commands
        for flag in ([], ["--json"])
    )
    output += cli("get", path, HOSTILE, "nope" + HOSTILE, status=1, color=True).output
    assert output.replace("\n", "").isprintable()
    assert "<pickled test_cli.Explosive" in output


@pytest.mark.parametrize(
    "command",
    [
        "ls",
        "get p k",
        "clear p k",
        "info",
        "stats",
        "report",
        "verify",
        "compact",
        "takeover",
        "export -o x.jsonl",
    ],
)
def test_a_mistyped_path_creates_nothing(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    name, *rest = command.split()
    assert "no tqlite store" in cli(name, "typo", *rest, status=1).stderr
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("command", "status"),
    [
        *(
            (line, 1)
            for line in (
                "ls nope",
                "get train nope",
                "get train r0 --field nope",
                "get train --where n>9",
                "clear nope --all",
            )
        ),
        *(
            (line, 1)
            for line in (
                "stats --by nope",
                "stats --field nope",
                "report --score nope",
                "compact nope",
            )
        ),
        *(
            (line, 2)
            for line in (
                "ls train --where n=1",
                "ls --follow",
                "get train",
                "clear train",
                "clear train r0 --all",
                "compact --max-cleared big",
            )
        ),
    ],
)
def test_exit_statuses(run, tmp_path, monkeypatch, command, status):
    monkeypatch.chdir(tmp_path)
    name, *rest = command.split()
    assert "Error" in cli(name, run, *rest, status=status).stderr


def test_the_commands_load_no_torch(run, tmp_path):
    code = """
        import sys
        from tqlite_cli.main import main
        for name, *rest in map(str.split, sys.argv[2:]):
            main([name, sys.argv[1], *rest], standalone_mode=False)
        print({"torch", "tensordict"} & set(sys.modules))
    """
    commands = [
        "ls train",
        "get train r0",
        "info",
        "stats",
        "verify",
        "report",
        "export -o x.jsonl",
        "import x.jsonl --force",
        "clear train r0",
        "compact --compress",
    ]
    assert python(code, run, *commands, cwd=tmp_path).endswith("set()\n")


@pytest.mark.parametrize("width", [24, 40, 61, 80])
def test_no_number_is_cut_in_a_narrow_terminal(store, path, width):
    names = [f"a_long_measure_{n}" for n in range(9)]
    for step in (1000001, 1000002):
        tag = {"step": step, "lr": -1.237e-06, "loss": -1.237e-06, "kl": -1.237e-06}
        store.kv_put(f"key{step}", "p", dict.fromkeys(names, torch.full([3], -1.237e-06)), tag)
    fields = [word for name in names for word in ("--field", name)]
    for command in (["stats"], ["stats", "--by", "step", *fields], ["ls", "p", "--sort", "lr"]):
        output = cli(command[0], path, *command[1:], env={"COLUMNS": str(width)}).stdout
        assert max(map(len, output.splitlines())) <= width
        assert set(re.findall(r"-1[-\d.e]*", output)) == {"-1.237e-06"}
        assert set(re.findall(r"10\d*", output)) <= {"1000001", "1000002", "1000000"}
        if "--by" in command:
            assert output.count("-1.237e-06") == 2 * len(names)


def test_stats_by_step_lead_with_the_reward_and_name_what_does_not_fit(store, path):
    for step, scores in enumerate([[0, 0.5], [0, 0, 0, 1.0]]):
        fields = {f"field_{n}": torch.arange(step + n) for n in range(9)}
        store.kv_put(str(step), "p", fields | {"rm_scores": torch.tensor(scores)}, {"step": step})
    lines = cli("stats", path, "--by", "step", env={"COLUMNS": "80"}).stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:4]] == [
        ["step", "SAMPLES", "sum(rm_scores)"],
        ["0", "1", "0.5"],
        ["1", "1", "1"],
    ]
    assert lines[4] == "Means are over samples."
    assert "len(field_8)" in " ".join(lines[5:])


def test_a_sorted_listing_shows_the_value(run):
    chosen = [run, "train", "--sort", "-len(ids) * 1.5", "--limit", 1]
    assert cli("ls", *chosen).stdout.splitlines()[1].split()[:2] == ["r3", "6"]
    assert "sorted by len(ids) * 1.5: 6" in cli("get", *chosen).stdout
    assert [each["sort_value"] for each in cli_json("ls", *chosen)] == [6]


@pytest.mark.parametrize("command", ["ls train", "get train r0", "stats", "export -o -"])
def test_kept_samples_that_are_left_out_are_mentioned(run, command):
    name, *rest = command.split()
    assert "8 kept samples, which --cleared takes" in cli(name, run, *rest).stderr
    assert "--cleared" not in cli(name, run, *rest, "--cleared").stderr


def test_ordinary_text_is_not_escaped(store, path):
    text = (
        "\u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f469\u200d\U0001f4bb a\xa0b\u3000c \U0001fae9"
    )
    store.kv_put("k", "p", {"text": text}, {"title": text})
    assert cli("get", path, "p", "k").stdout.count(text) == 2
    assert text in cli("ls", path, "p", env={"COLUMNS": "60"}).stdout


def test_the_shell_completes_partitions(run):
    with tqlite.open(run) as store:
        for name in ("test", "t $(touch x)", "val"):
            store.kv_put("k", name, tag={})

    def completed(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        environment = os.environ | words | {"_TQLITE_COMPLETE": "bash_complete"}
        return subprocess.check_output([sys.executable, "-m", "tqlite"], env=environment).split()

    assert completed(f"tqlite stats {run} t") == [b"plain,train", b"plain,test"]
    assert completed(f"tqlite get {run}-typo t") == []
