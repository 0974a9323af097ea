"""Fine-tunes a Hugging Face language model, with bf16 autocast, accumulation, clipping and checkpoints.

    pip install transformers
    hvdrun -np 2 examples/finetune.py --steps 100
    hvdrun -np 2 examples/finetune.py --steps 200    # resumes at step 100

The lines marked "hvd" are all that differs from a single-process script.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import hvdcpp.torch as hvd

WARMUP_STEPS = 10


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model on a text.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--steps", type=positive, default=100, help="in all, those of earlier runs included")
    parser.add_argument("--tokens", type=positive, default=128, help="in a sequence")
    parser.add_argument("--batch", type=positive, default=4, help="sequences in one pass of one rank")
    parser.add_argument("--passes", type=positive, default=2, help="passes that a step accumulates")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--checkpoint", type=Path, default=Path("finetune.pt"), help="resumed if it exists")
    parser.add_argument("--save-every", type=positive, default=50, metavar="STEPS")
    return parser.parse_args()


def load_sequences(args: argparse.Namespace) -> Tensor:
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    if len(tokens) < args.tokens:
        sys.exit(f"the text has only {len(tokens)} tokens; lower --tokens, or give a longer one")
    return tokens[: len(tokens) // args.tokens * args.tokens].view(-1, args.tokens)


def batches_of(step: int, sequences: Tensor, args: argparse.Namespace) -> Iterator[Tensor]:
    """They follow from the step's number, as dropout does, so a resumed run repeats an unbroken one."""
    draw = torch.Generator().manual_seed(step)
    rows = torch.randint(len(sequences), (hvd.size(), args.passes, args.batch), generator=draw)
    torch.manual_seed(step * hvd.size() + hvd.rank())
    yield from sequences[rows[hvd.rank()]]  # hvd


def save(path: Path, model: nn.Module, optimizer: Optimizer, step: int) -> None:
    """The old checkpoint stays whole until the new one is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    torch.save(
        {"version": 1, "step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()},
        partial,
    )
    os.replace(partial, path)


def resume(path: Path, model: nn.Module, optimizer: Optimizer) -> int:
    """Returns the number of steps done. Only rank 0 reads the file, so the hosts need no shared disk."""
    step = 0
    if hvd.rank() == 0 and path.exists():
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        step = checkpoint["step"]
        print(f"resuming from {path} after step {step}")
    hvd.broadcast_parameters(model)  # hvd
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)  # hvd
    return int(hvd.broadcast_object(step))  # hvd


def main() -> None:
    args = parse_arguments()
    hvd.init()  # hvd
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())  # hvd
        torch.cuda.set_device(device)

    sequences = load_sequences(args).to(device)
    model: nn.Module = AutoModelForCausalLM.from_pretrained(args.model)
    model.to(device, torch.float32).train()
    optimizer = hvd.DistributedOptimizer(  # hvd
        torch.optim.AdamW(model.parameters()), model.named_parameters(), backward_passes_per_step=args.passes
    )

    for step in range(resume(args.checkpoint, model, optimizer) + 1, args.steps + 1):
        optimizer.param_groups[0]["lr"] = args.lr * min(1, step / WARMUP_STEPS)
        optimizer.zero_grad()
        step_loss = torch.zeros((), device=device)
        for batch in batches_of(step, sequences, args):
            with torch.autocast(device.type, dtype=torch.bfloat16):
                loss = model(input_ids=batch, labels=batch).loss / args.passes
            loss.backward()
            step_loss += loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The last pass has averaged the gradients.
        optimizer.step()

        mean_loss = hvd.allreduce(step_loss)  # hvd
        if hvd.rank() == 0:
            print(f"step {step}/{args.steps}  loss {mean_loss:.3f}  gradient norm {norm:.2f}")
            if step % args.save_every == 0 or step == args.steps:
                save(args.checkpoint, model, optimizer, step)


if __name__ == "__main__":
    main()
