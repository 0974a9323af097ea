"""What a launcher has told this process, before `init`."""

from __future__ import annotations

from hvdcpp import _native

__all__ = ["get_env_rank_and_size"]


def get_env_rank_and_size() -> tuple[int, int]:
    """The rank and the size that `init` will give. With no launcher they are 0 and 1."""
    return _native.launched_rank_and_size() or (0, 1)
