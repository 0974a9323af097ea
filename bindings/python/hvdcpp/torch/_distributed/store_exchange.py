"""Lets the ranks of a process group tell each other something through torch's store."""

from __future__ import annotations

import json
import os
import secrets
import time
from datetime import timedelta
from typing import Any

from torch.distributed import Store

from hvdcpp._native import HorovodInternalError

_POLL_SECONDS = 0.02


class StoreExchange:
    """torchrun's store outlives a world, and even a restart of the ranks, so it may hold stale keys."""

    def __init__(self, store: Store, place: int, size: int, timeout: timedelta) -> None:
        self._store, self._place, self._size, self._timeout = store, place, size, timeout
        # Each of torchrun's agents counts only its own restarts.
        has_one_agent = os.environ.get("GROUP_WORLD_SIZE", "1") == "1" or "HVDCPP_JOB_ID" in os.environ
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0) if has_one_agent else self._agree_on_token()
        self._prefix = f"hvdcpp/{attempt}/{size}"

    def allgather(self, value: object) -> list[Any]:
        """Every rank's `value`, by way of JSON."""
        store, arrivals = self._store, f"{self._prefix}/arrivals"
        exchange = (store.add(arrivals, 1) - 1) // self._size
        keys = [f"{self._prefix}/{exchange}/{rank}" for rank in range(self._size)]
        store.set(keys[self._place], json.dumps(value))
        try:
            store.wait(keys, self._timeout)
        except RuntimeError as error:
            missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            # Withdraw, so that the ranks can try again.
            store.delete_key(keys[self._place])
            store.add(arrivals, -1)
            raise self._absence_of(missing) from error
        return [json.loads(text) for text in store.multi_get(keys)]

    def _agree_on_token(self) -> str:
        """Rank 0's fresh token. The others ask for it with a token of their own, so no old answer can fit."""
        store, token = self._store, secrets.token_hex(16)
        if self._place != 0:
            store.set(f"hvdcpp/question/{self._place}", token)
            try:
                store.wait([f"hvdcpp/answer/{token}"], self._timeout)
            except RuntimeError as error:
                raise self._absence_of([0]) from error
            token = store.get(f"hvdcpp/answer/{token}").decode()
            store.set(f"hvdcpp/{token}/heard/{self._place}", "")
            return token
        deadline = time.monotonic() + self._timeout.total_seconds()
        missing = list(range(1, self._size))
        while missing := [rank for rank in missing if not store.check([f"hvdcpp/{token}/heard/{rank}"])]:
            if time.monotonic() > deadline:
                raise self._absence_of(missing)
            for rank in missing:
                if store.check([f"hvdcpp/question/{rank}"]):
                    store.set(f"hvdcpp/answer/{store.get(f'hvdcpp/question/{rank}').decode()}", token)
            time.sleep(_POLL_SECONDS)
        return token

    def _absence_of(self, ranks: list[int]) -> HorovodInternalError:
        return HorovodInternalError(
            f"Timed out after {self._timeout.total_seconds():g} s, waiting for ranks {ranks} of {self._size} "
            "to make the process group. Check that every rank makes it, with the same backend and size."
        )
