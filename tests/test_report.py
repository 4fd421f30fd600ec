"""What `tqlite report` puts in its page. tests/frameworks/test_viewer.py looks at it."""

import base64
import io
import math
import re

import numpy as np
import pytest
import torch
from PIL import Image
from reports import byte_tokenizer, put_step, report
from support import cli

import tqlite
from tqlite_cli.report import contents, sections


@pytest.fixture
def tokenizer(tmp_path):
    return byte_tokenizer(tmp_path)


@pytest.fixture
def run(store, path, tokenizer):
    for step, right in enumerate([(2, 4), (4, 1), (0, 0)], 1):
        put_step(store, tokenizer, step, right)
    store.kv_put("3-1_2", "train", {"log_probs": torch.full([3], math.nan)})
    return path


def test_the_curves_that_matter_come_first(run):
    page = report(run)
    titles = [curve["title"] for curve in page.sections[0]["curves"]]
    assert titles[:4] == ["Score", "Response length", "Groups with no variance", "NaN or infinity"]
    assert page.curve("Score")["values"] == [0.75, 0.625, 0]
    assert page.curve("Score")["spread"][0] == pytest.approx(np.std([1] * 6 + [0] * 2), 1e-5)
    assert page.curve("Groups with no variance")["values"] == [50, 50, 100]
    assert page.curve("NaN or infinity")["values"] == [0, 0, 1]
    assert page.curve("NaN or infinity")["subtitle"] == "samples, in log_probs"
    assert "6 samples without fields" in " ".join(page.sections[0]["notes"])


def test_a_group_has_its_prompt_once_and_its_rollouts_as_text(run, tmp_path):
    page = report(run, "--tokenizer", tmp_path)
    groups = page.groups()
    assert [(group["prompt"], group["mean"], group["change"]) for group in groups[::2]] == [
        (0, 0.5, None),
        (0, 1, 0.5),
        (0, 0, -1),
    ]
    system, user = groups[1]["shared"]["raw_prompt"]["chat"]
    assert (system["parts"], user["parts"][1]) == ([{"brief": "be brief"}], {"brief": "question 1"})
    data = base64.b64decode(page.pictures[user["parts"][0]["image"]].partition(",")[2])
    assert (np.asarray(Image.open(io.BytesIO(data))) == np.full((20, 30, 3), 10)).all()
    assert len(page.pictures) == 2
    fields = groups[0]["rollouts"][2]["fields"]
    assert "".join(fields["responses"]["tokens"]) == "no 1-0 سلام 👩‍💻!!"
    assert len(fields["responses"]["tokens"]) == len(fields["log_probs"]["numbers"])
    assert fields["log_probs"]["numbers"][:3] == [0, -0.333, -0.667]
    assert {"tools_kwargs", "response_mask"} <= set(page.sections[0]["quiet"])


def test_options_name_the_parts_of_a_run(run):
    page = report(run, "--by", "global_steps * 10", "--by", "data_source", "--score", "-len(uid)")
    cells = [(cell["x"], cell["line"]) for cell in page.sections[0]["cells"]]
    assert cells == [(step, line) for line in ("even", "odd") for step in (10, 20, 30)]
    assert page.curve("Score")["values"] == [-3] * 6
    page = report(run, "--group", "global_steps", "--where", "global_steps < 3")
    assert [group["size"] for group in page.groups()] == [8, 8]
    page = report(run, "--prompt", "global_steps > 1")
    assert [group["prompt"] for group in page.groups()] == [0, 0, 1, 1, 1, 1]


def test_prompts_are_told_by_their_text_where_an_index_says_nothing(path):
    with tqlite.open(path, keep_cleared=True) as store:
        for step in range(2):  # The keys are used again.
            fields = {"prompt": list("aabb"), "completion": list("wxyz"), "index": [0] * 4}
            store.kv_batch_put(
                list("1234"), "p", fields | {"reward": [step, 0, 1, 1]}, [{"step": step}] * 4
            )
            store.clear_partition("p")
    groups = report(path, "--cleared").groups()
    assert [
        (each["cell"], each["prompt"], each["shared"]["prompt"]["brief"]) for each in groups
    ] == [
        (0, 0, "a"),
        (0, 1, "b"),
        (1, 0, "a"),
        (1, 1, "b"),
    ]
    assert [rollout["score"] for rollout in groups[2]["rollouts"]] == [1, 0]
    assert "8 kept samples" in cli("report", path, "-o", f"{path}2.html", status=1).stderr


def test_a_full_page_has_the_extremes_and_some_of_every_step(store, path, tokenizer, monkeypatch):
    for step in range(10):
        put_step(store, tokenizer, step, [1 + (step + index) % 3 for index in range(12)])
    store.kv_put("6-7_3", "train", {"rm_scores": torch.tensor([9.0])})
    store.kv_put("4-5_3", "train", {"rm_scores": torch.tensor([-9.0])})
    whole = report(path)
    monkeypatch.setitem(contents._LIMITS, "bytes", 30_000)
    page = report(path, "--top", 1)
    groups = page.groups()
    assert 20 < len(groups) < 60
    assert len(whole.html) - len(page.html) > 30_000
    assert page.sections[0]["curves"] == whole.sections[0]["curves"]
    assert {group["cell"] for group in groups} == set(range(10))
    assert {9, -9} <= {rollout["score"] for group in groups for rollout in group["rollouts"]}
    assert len({group["prompt"] for group in groups}) < 9
    assert f"only {4 * len(groups)} are in this page" in page.sections[0]["notes"][0]
    monkeypatch.setattr(sections, "_MOST_STEPS", 4)
    thinned = report(path).sections[0]
    assert [cell["x"] for cell in thinned["cells"]] == [0, 3, 6, 9]
    assert "Only one step in 3 is shown." in thinned["notes"]


def test_a_partition_that_is_no_run_has_distributions_and_samples(store, path):
    png = io.BytesIO()
    Image.new("RGB", (999, 500), "red").save(png, "PNG")
    images = [
        torch.zeros(3, 16, 16, dtype=torch.uint8),
        {"bytes": png.getvalue(), "path": None},
        "data:image/png;base64," + base64.b64encode(png.getvalue()).decode(),
        png.getvalue()[:50],
    ]
    fields = {"text": ["a" * n for n in (5, 6, 7, 800)], "label": list("xxyx"), "image": images}
    store.kv_batch_put(list("abcd"), "reviews", fields)
    store.kv_put("only a tag", "marks", tag={"n": 1})
    page = report(path)
    reviews, marks = page.sections
    assert (reviews["step"], reviews["curves"], reviews["grouped"]) == (None, [], False)
    assert reviews["distributions"][0] == {
        "title": "label",
        "bars": [["x", 3], ["y", 1]],
        "others": 0,
    }
    assert reviews["distributions"][1]["range"] == [5, 800]
    nodes = [group["rollouts"][0]["fields"]["image"] for group in page.groups()]
    assert [nodes[0]["brief"], nodes[1]["items"][0][1]["brief"], nodes[2]["brief"]] == [
        "image of 16x16",
        "image of 999x500",
        "image of 999x500",
    ]
    assert nodes[3]["brief"].startswith("b'\\x89PNG")
    assert marks["included"] == 1


ODD = [
    None,
    math.nan,
    -math.inf,
    1e308,
    -1e308,
    10**400,
    -(10**400),
    True,
    "",
    "\ud800",
    [],
    [10**30, 1.5],
    [[1], [2, 3]],
    {"role": 1},
    [{"role": "user", "content": None, "tool_calls": [{"name": "f"}]}],
    b"RIFF",
    torch.zeros(0),
    torch.ones(2, 3),
    torch.ones(2, dtype=torch.complex64),
    np.array(["a", "b"]),
    np.array([None, 1], object),
    {"a": {1: torch.ones(2)}},
]


@pytest.mark.parametrize("first", range(len(ODD)))
def test_any_value_may_be_in_any_role(path, first):
    names = ("step", "reward", "uid", "prompt", "responses", "other")
    with tqlite.open(path, sync=False, sign_pickles=True) as store:
        for at, value in enumerate([ODD[first], *ODD, *ODD]):
            fields, tag = dict.fromkeys(names, value), dict.fromkeys(names[at % 7 :], value)
            store.kv_put(str(at), "p", fields, tag)
    assert report(path).sections[0]["included"] == 1 + 2 * len(ODD)


def test_stored_text_is_only_in_the_packed_data_and_nothing_is_loaded(store, path):
    store.kv_put("</script>zebra", "<b>zebra", {"<i>zebra": "zebra"}, {"zebra": 1})
    html = report(path, "--where", "key != '</script>zebra2'").html
    assert "zebra" not in html
    assert re.findall(r"https?://[^\"]*", html) == ["http://www.w3.org/2000/svg"]
