"""Makes torch's store last as long as rank 0, which serves it.

torchrun serves the store itself, so it outlives `destroy_process_group()`. Here it would close, and a rank
that is quicker to call `init_process_group()` again would connect to the old store and then lose it.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import torch.distributed as dist

_kept: list[object] = []


def keep_store_open() -> None:
    if not dist.is_available():
        return
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")  # A function hides its name.
    create_store = rendezvous._create_c10d_store
    job_port = os.environ.get("MASTER_PORT")

    @functools.wraps(create_store)
    def create_and_keep(*arguments: Any, **keywords: Any) -> Any:
        store = create_store(*arguments, **keywords)
        if not _kept and str(store.port) == job_port:
            _kept.append(store)
        return store

    rendezvous._create_c10d_store = create_and_keep
