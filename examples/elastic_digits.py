"""Trains on scikit-learn's handwritten digits, and survives the loss of a rank or of the whole job.

    hvdrun -np 4 --min-np 2 examples/elastic_digits.py --crash-at 100    # rank 1 is killed once
    hvdrun -np 4 --state-dir run1 examples/elastic_digits.py             # Ctrl-C, then run it again

On the same number of ranks it ends with the same weights, however often it was interrupted.
"""

from __future__ import annotations

import argparse
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hvdcpp.torch as hvd
from hvdcpp.torch import elastic

GLOBAL_BATCH = 64
STEPS_PER_COMMIT = 10


@elastic.run
def train(state: elastic.TorchState, data: TensorDataset, epochs: int, crash_at: int | None) -> None:
    batch_size = max(1, GLOBAL_BATCH // hvd.size())
    batches = DataLoader(data, batch_size=batch_size, sampler=state.sampler)
    while state.sampler.epoch < epochs:
        for index, (images, labels) in enumerate(batches):
            state.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(state.model(images), labels)
            loss.backward()
            state.optimizer.step()
            state.sampler.record_batch(index, batch_size)
            state.step += 1
            state.loss = loss.item()
            if state.step % STEPS_PER_COMMIT == 0:
                state.commit()
            if state.step == crash_at and hvd.rank() == min(1, hvd.size() - 1):
                os.kill(os.getpid(), signal.SIGKILL)
        state.schedule.step()
        state.sampler.set_epoch(state.sampler.epoch + 1)
        state.commit()
        if hvd.rank() == 0:
            print(f"epoch {state.sampler.epoch:2}/{epochs}  step {state.step:3}  loss {state.loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Elastic training on scikit-learn's handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="kill a rank there, once")
    arguments = parser.parse_args()
    is_first_start = os.environ.get("HVDCPP_RESTARTS", "0") == "0"

    hvd.init()
    torch.manual_seed(hvd.rank())
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    data = TensorDataset(images, labels)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), 0.01), model.named_parameters()
    )
    state = elastic.TorchState(
        model,
        optimizer,
        schedule=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs),
        sampler=elastic.ElasticSampler(data),
        step=0,
        loss=0.0,
    )
    train(state, data, arguments.epochs, arguments.crash_at if is_first_start else None)

    if hvd.rank() == 0:
        with torch.no_grad():
            accuracy = (model.eval()(images).argmax(dim=1) == labels).float().mean()
            weights = nn.utils.parameters_to_vector(model.parameters()).double().sum()
        print(f"training accuracy {accuracy:.1%}, sum of the weights {weights:.12f}")


if __name__ == "__main__":
    main()
