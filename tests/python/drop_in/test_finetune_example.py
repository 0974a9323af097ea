"""examples/finetune.py, on a tiny GPT-2 that is made here."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from support.script import hvdrun, run_script

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "finetune.py"


def save_tiny_model(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(tokens), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def train_whole_and_in_two_parts(folder):
    main = runpy.run_path(str(EXAMPLE))["main"]
    save_tiny_model(model := folder / f"model.{os.environ['HOROVOD_RANK']}")
    for checkpoint, steps in [("whole.pt", 12), ("parts.pt", 5), ("parts.pt", 12)]:
        flags = {"model": model, "text": folder / "text", "checkpoint": folder / checkpoint, "steps": steps}
        sys.argv[1:] = [*(f"--{name}={value}" for name, value in flags.items()), "--tokens=16", "--lr=0.03"]
        main()


@pytest.mark.slow
def test_it_learns_and_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    (tmp_path / "text").write_text("round and round " * 100)
    finished = run_script(hvdrun(2), train_whole_and_in_two_parts, tmp_path, time_limit=170)
    assert finished.exit_code == 0
    assert "after step 5" in finished.output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", finished.output)]
    assert len(losses) == 24
    assert losses[11] < losses[0] - 1
    whole, parts = (torch.load(tmp_path / name) for name in ("whole.pt", "parts.pt"))
    torch.testing.assert_close(whole["model"], parts["model"], rtol=0, atol=0)
