"""The job that made the sample in format-1/, on two ranks. Started on a sample, it prints what it finds."""

import json
import random

import torch
from quick_start import skip_dynamo
from torch import nn

import hvdcpp.torch as hvd
from hvdcpp.torch import elastic


@elastic.run
def train(state):
    if state.note is None:
        with torch.no_grad():
            state.model[0].weight.copy_(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
            state.model[1].running_mean.fill_(10 + hvd.rank())
        state.model[0].weight.grad = torch.ones(2, 2)
        state.optimizer.step()
        state.sampler.record_batch(0, 2)
        state.note = {"text": "naïve", "half": torch.tensor([0.5], dtype=torch.bfloat16)}
        random.seed(hvd.rank())
        state.commit()
        return
    found = {
        "weight": state.model[0].weight.tolist(),
        "momentum": state.optimizer.state[state.model[0].weight]["momentum_buffer"].tolist(),
        "mean": state.model[1].running_mean.tolist(),
        "samples": list(state.sampler),
        "note": [state.note["text"], str(state.note["half"].dtype), state.note["half"].item()],
        "random": random.random(),
    }
    print(json.dumps(found))
    state.commit()


if __name__ == "__main__":
    skip_dynamo()
    hvd.init()
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    train(elastic.TorchState(model, optimizer, sampler=elastic.ElasticSampler(range(8), seed=7), note=None))
