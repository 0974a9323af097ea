"""The backend as a subclass of c10d's Backend, which torch puts into a ProcessGroup of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._C._distributed_c10d import Backend

from hvdcpp.torch._distributed import NAME
from hvdcpp.torch._distributed.collectives import Collectives
from hvdcpp.torch._distributed.communicator import Communicator


class HvdcppBackend(Collectives, Backend):
    def __init__(self, communicator: Communicator) -> None:
        Backend.__init__(self, communicator.rank, communicator.size)
        Collectives.__init__(self, communicator)

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Backend.Options:
        return Backend.Options(NAME, self._communicator.timeout)

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: object, ranks: Sequence[int], options: Any) -> HvdcppBackend | None:
        """All members call this. Those outside `ranks` get None."""
        if self._communicator.rank not in ranks:
            return None
        return HvdcppBackend(self._communicator.split(options.group_name, ranks, options._timeout))
