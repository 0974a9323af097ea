"""Fits the mean of the ranks, and prints where this rank ran and on what."""

import re
import socket
import sys
from pathlib import Path

import torch

import hvdcpp.torch as hvd

hvd.init()
weight = torch.zeros(1, requires_grad=True)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0.5), named_parameters=[("weight", weight)])
for _ in range(3):
    optimizer.zero_grad()
    (weight - hvd.rank()).square().sum().backward()
    optimizer.step()
assert weight.item() == (hvd.size() - 1) / 2, weight

library = re.search(r"build/mpi/(\w+)/lib/libmpi\.so", Path("/proc/self/maps").read_text())
sys.stdout.write(f"{hvd.rank()}/{hvd.size()}:{socket.gethostname()}:{library[1] if library else 'no-mpi'}\n")
