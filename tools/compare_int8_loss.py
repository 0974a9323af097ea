"""Fine-tunes distilgpt2 with and without `Compression.int8`, and compares the losses on held-out text.

    tests/hosts/with-hosts 2 -- hvdrun -np 2 -H host1,host2 tools/compare_int8_loss.py

Both runs start from the same weights, and get the same batches and the same dropout. It exits with 1 if the
final losses differ by more than 2%.
"""

from __future__ import annotations

import argparse
import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hvdcpp.torch as hvd
from hvdcpp.torch.compression import Compressor

TOKENS = 128
HELD_OUT = 8
LARGEST_GAP = 0.02


def load_sequences(model: str) -> Tensor:
    """Python's language reference, in shuffled pieces."""
    text = "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"])
    sequences = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, TOKENS)
    return sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def held_out_loss(model: nn.Module, sequences: Tensor) -> float:
    model.eval()
    own = sequences[:HELD_OUT][hvd.rank() :: hvd.size()]
    total = sum(float(model(input_ids=row[None], labels=row[None]).loss) for row in own)
    return hvd.allreduce(float(total), op=hvd.Sum) / HELD_OUT


def fine_tune(model: nn.Module, sequences: Tensor, steps: int, compression: Compressor) -> None:
    """Each rank takes one sequence in each step."""
    model.train()
    torch.manual_seed(hvd.rank())
    plain = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), compression=compression)
    training = sequences[HELD_OUT:]
    for step in range(steps):
        batch = training[(step * hvd.size() + hvd.rank()) % len(training)][None]
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the loss with and without Compression.int8.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    hvd.init()
    if hvd.local_size() == hvd.size():
        sys.exit("Compression.int8 changes nothing on one host. Start this on two or more.")

    sequences = load_sequences(args.model)
    losses: dict[str, float] = {}
    for name in ("none", "int8"):
        model: nn.Module = AutoModelForCausalLM.from_pretrained(args.model)
        if not losses:
            losses["before"] = held_out_loss(model, sequences)
        fine_tune(model, sequences, args.steps, getattr(hvd.Compression, name))
        losses[name] = held_out_loss(model, sequences)
    gap = losses["int8"] / losses["none"] - 1
    if hvd.rank() == 0:
        print(*(f"{name} {loss:.4f}" for name, loss in losses.items()), f"gap {gap:+.2%}", sep="  ")
    if not abs(gap) <= LARGEST_GAP:
        sys.exit(f"the final losses differ by more than {LARGEST_GAP:.0%}")


if __name__ == "__main__":
    main()
