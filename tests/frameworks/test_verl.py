"""verl's whole trainer under `tqlite run`. Only generation and the sending of weights are faked."""

import collections
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import TQLITE, cli_json, on_loopback
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TRAINER = Path(__file__).parent / "verl_on_cpu" / "train.py"
STEPS, PROMPTS_A_STEP, GROUP = 4, 4, 4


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


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_the_trainer_takes_its_steps_and_loses_no_group(path, tmp_path, mode):
    write_model(tmp_path / "model")
    write_prompts(tmp_path / "prompts.parquet")
    settings = [f"trainer.v1.trainer_mode={mode}", f"trainer.total_training_steps={STEPS}"]
    command = [*TQLITE, "run", path, "--keep-cleared", "--", sys.executable, TRAINER, *settings]
    done = on_loopback(command, cwd=tmp_path, timeout=550)

    steps = re.findall(r"training/global_step:(\d+)", done.stdout)
    assert steps == [str(step + 1) for step in range(STEPS)]
    samples = cli_json("ls", path, "train", "--cleared")
    assert "failure" not in {sample["tag"].get("status") for sample in samples}
    trained = [sample["key"] for sample in samples if "advantages" in sample["fields"]]
    groups = collections.Counter(key.partition("_")[0] for key in trained)
    assert list(groups.values()) == [GROUP] * (STEPS * PROMPTS_A_STEP)
    [shown] = cli_json("get", path, "train", trained[0], "--cleared", "--field", "extra_fields")
    assert "pickled verdicts.Verdict" in str(shown["fields"])
    assert (tmp_path / "checkpoints" / f"global_step_{STEPS}").is_dir()
