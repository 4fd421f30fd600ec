"""verl's whole trainer under `tqlite run`. Only generation and the sending of weights are faked."""

import collections
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from reports import report
from support import TQLITE, cli_json, on_loopback
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TRAINER = Path(__file__).parent / "verl_on_cpu" / "train.py"
STEPS, PROMPTS_A_STEP, GROUP = 5, 4, 4


def write_model(folder):
    words = ["<pad>", "<end>", "<unknown>", "add", *map(str, range(60))]
    by_word = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unknown>"))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=by_word,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{% for turn in messages %}{{ turn.content }} <end> {% endfor %}",
    )
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def write_prompts(file):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"add {n} {n}"}],
            "reward_model": {"style": "rule", "ground_truth": str(n + n)},
            "extra_info": {"index": n},
        }
        for n in range(16)
    ]
    pd.DataFrame(rows).to_parquet(file)


def run_until_stalled(command, folder):
    """Then the first process of its own namespace ends, and the kernel kills all the others."""
    launcher = 'STALL_AT=4 "$@" 2>&1 | sed -u /stalled/q >killed.log &'
    waiter = "until grep -qs stalled killed.log; do kill -0 $! || exit; sleep 0.2; done"
    namespace = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    on_loopback([*namespace, "sh", "-c", f"{launcher} {waiter}", "-", *command], cwd=folder)
    return (folder / "killed.log").read_text()


def metric(name, output):
    return [float(value) for value in re.findall(rf"{name}:(?:np\.\w+\()?(-?[\d.]+)", output)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_the_trainer_is_killed_and_started_again_and_loses_no_group(path, tmp_path, mode):
    write_model(tmp_path / "model")
    write_prompts(tmp_path / "prompts.parquet")
    settings = [f"trainer.v1.trainer_mode={mode}", f"trainer.total_training_steps={STEPS}"]
    command = [*TQLITE, "run", path, "--keep-cleared", "--", sys.executable, TRAINER, *settings]
    assert metric("training/global_step", run_until_stalled(command, tmp_path)) == [1, 2, 3]
    before = cli_json("ls", path, "train", "--cleared")
    again = on_loopback(command, cwd=tmp_path)

    assert "attempt 2 starts with an empty queue" in again.stderr
    assert metric("training/global_step", again.stdout) == [3, 4, 5]
    staleness = metric("trajectory_staleness_worst/max", again.stdout)
    assert staleness == [0, 0, 0] if mode == "sync" else 0 <= max(staleness) <= 2
    samples = cli_json("ls", path, "train", "--cleared")
    assert {each["key"] for each in before} <= {each["key"] for each in samples}
    assert "failure" not in {sample["tag"].get("status") for sample in samples}
    trained = [sample for sample in samples if "advantages" in sample["fields"]]
    groups = collections.Counter((each["attempt"], each["key"].split("_")[0]) for each in trained)
    assert set(groups.values()) == {GROUP}
    assert sorted(attempt for attempt, _ in groups) == sorted([1, 2] * 3 * PROMPTS_A_STEP)
    [shown] = cli_json(
        "get", path, "train", trained[0]["key"], "--cleared", "--field", "extra_fields"
    )
    assert "pickled verdicts.Verdict" in str(shown["fields"])
    by_step = ["--by", "attempt", "--by", "global_steps", "--where", "len(advantages) > 0"]
    steps = cli_json("stats", path, "train", "--cleared", *by_step)
    if mode == "sync":
        means = [step["fields"]["rm_scores"]["mean"] for step in steps if step["group"][0] == 2]
        assert means == pytest.approx(metric("critic/score/mean", again.stdout))
    [section] = report(path, "--cleared", "--where", "len(advantages) > 0").sections
    assert section["groups"]["size"] == [GROUP] * len(groups)
    assert {cell["line"] for cell in section["cells"]} == {"attempt 1", "attempt 2"}
    if mode != "sync":
        [saved] = cli_json("info", tmp_path / "checkpoints" / "global_step_4" / "transfer_queue")
        assert saved["samples"] > saved["cleared_samples"] == 0
