"""The stored form of one rank's share of an optimizer's state, and how shares become a whole again.

A share is a dict of plain values and tensors, so `torch.load(weights_only=True)` reads it:

    format    "optimizer state share"
    version   1
    position  the rank's place among the members, from 0
    count     the number of members
    stamp     a number that is the same in the shares of one state
    content   in share 0, a `state_dict()` that lacks the others' entries of "state". In the others, a dict
              that has their entries under "state", or is empty

With `Compression.int8`, it may also have the member's residuals, which _optimizer/residuals.py describes.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from hvdcpp.torch import _digests
from hvdcpp.torch._optimizer import residuals

_FORMAT = "optimizer state share"
_VERSION = 1
_FIELDS = {"position": int, "count": int, "stamp": int, "content": Mapping}


def make_share(content: Mapping[str, Any], position: int, count: int, stamp: int) -> dict[str, Any]:
    fields = {"position": position, "count": count, "stamp": stamp, "content": content}
    return {"format": _FORMAT, "version": _VERSION, **fields}


def stamp_of(states: Mapping[Tensor, object]) -> int:
    """A stamp for a state that each member has loaded by itself. It reads one element of each tensor."""
    firsts = [
        [_first_number(value, parameter) for value in state.values()]
        for parameter, state in states.items()
        if isinstance(state, Mapping)
    ]
    read = iter(_digests.items([first for of_state in firsts for first in of_state if type(first) is Tensor]))
    numbers = [
        sorted(repr(next(read) if type(first) is Tensor else first) for first in each) for each in firsts
    ]
    return zlib.crc32(repr(numbers).encode())


def _first_number(value: object, parameter: Tensor) -> object:
    """That of a tensor stays on its device."""
    if type(value) is Tensor and value.layout == torch.strided and value.numel() and not value.is_meta:
        # Loading casts to the parameter's dtype, and the root of a broadcast has not loaded.
        return None if value.is_complex() else value.detach()[(0,) * value.dim()].to(parameter.dtype)
    return value if isinstance(value, (int, float)) else None


def _is_share(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("format") == _FORMAT


def refuse_share(state_dict: object) -> None:
    if _is_share(state_dict) or (isinstance(state_dict, (list, tuple)) and any(map(_is_share, state_dict))):
        raise ValueError(
            "load_state_dict takes a whole state, not shares. Read the shares of all ranks that saved, and "
            "pass hvd.merge_state_dict_shares(shares)."
        )


def merge_state_dict_shares(shares: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """An ordinary `state_dict()` from every rank's `optimizer.state_dict_share()`, given in any order.

    It needs no `init()`, and copies no tensor. The result loads at any number of ranks, sharded or not.
    """
    if isinstance(shares, (Mapping, str)) or not isinstance(shares, Iterable):
        raise _error(f"it takes a list of all ranks' shares, not a {type(shares).__name__}.")
    given = list(shares)
    for index, share in enumerate(given):
        _check_share(index, share)
    _check_complete(given)
    first, *others = (share["content"] for share in sorted(given, key=lambda share: share["position"]))
    merged = {**first, **residuals.merge(given)}
    if any(others):
        entries = [entry for content in (first, *others) for entry in content["state"].items()]
        # Parameters come in their order, and then what the optimizer keeps under keys of its own.
        merged["state"] = dict(sorted(entries, key=lambda e: e[0] if isinstance(e[0], int) else float("inf")))
    return merged


def _error(reason: str) -> ValueError:
    return ValueError(f"merge_state_dict_shares: {reason}")


def _check_share(index: int, share: Any) -> None:
    if not _is_share(share):
        raise _error(
            f"item {index}, a {type(share).__name__}, is not a share. Pass what state_dict_share() returned, "
            "read with torch.load(). An ordinary state goes straight to load_state_dict()."
        )
    if share.get("version") != _VERSION:
        raise _error(
            f"item {index} has version {share.get('version')!r} of the format, and this hvdcpp reads version "
            f"{_VERSION}. Upgrade hvdcpp."
        )
    is_typed = all(isinstance(share.get(field), kind) for field, kind in _FIELDS.items())
    if not is_typed or not 0 <= share["position"] < share["count"]:
        raise _error(f"item {index} is damaged. Save it as state_dict_share() returned it.")


def _check_complete(shares: list[Mapping[str, Any]]) -> None:
    if not shares:
        raise _error("no share was given. Check the path of the files.")
    count, stamp = shares[0]["count"], shares[0]["stamp"]
    for index, share in enumerate(shares):
        if share["count"] != count:
            raise _error(
                f"item 0 is one of {count} shares, but item {index} is one of {share['count']}. Leave out "
                "the files that a job of another size has written."
            )
        if share["stamp"] != stamp:
            raise _error(
                f"items 0 and {index} were saved at different steps, or from different optimizers. Pass the "
                "shares of one checkpoint."
            )
    seen = Counter(share["position"] for share in shares)
    if repeated := sorted(position for position, times in seen.items() if times > 1):
        raise _error(f"share {repeated[0]} of {count} was given twice. Give each rank a file of its own.")
    if missing := [position for position in range(count) if position not in seen]:
        raise _error(f"of {count} shares, those at the positions {missing} are missing. Pass every rank's.")
