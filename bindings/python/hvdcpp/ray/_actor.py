"""The part of an executor that runs in each rank's actor."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray

from hvdcpp._as_horovod import as_horovod
from hvdcpp._elastic.protocol import SOCKET_VARIABLE, notice_silence
from hvdcpp._helpers import helper_command
from hvdcpp._launcher.base.processes import die_with_parent
from hvdcpp._launcher.call.invitation import Invitation
from hvdcpp._launcher.call.meeting import FOREIGN_VARIABLES, Site, reserve_site
from hvdcpp.ray.worker import BaseHorovodWorker


class Location(NamedTuple):
    """Where Ray has put an actor."""

    hostname: str
    node_id: str
    address: str
    gpu_ids: list[int | str]
    site: Site


class Worker(BaseHorovodWorker):
    def locate(self) -> Location:
        site, self._reservations = reserve_site()
        address = ray.util.get_node_ip_address()
        return Location(self.hostname(), self.node_id(), address, self.get_gpu_ids(), site)

    def become_rank(self, variables: Mapping[str, str], stands_in: bool) -> None:
        for name in FOREIGN_VARIABLES:
            os.environ.pop(name, None)
        self.update_env_vars(variables)
        if stands_in:
            as_horovod()

    def start_uploader(self, invitation: Invitation) -> None:
        """For rank 0 of an elastic job. The uploader outlives it, and takes its commits to the driver."""
        with invitation.accept("the driver") as driver:
            notice_silence(driver)
            self._uploader = subprocess.Popen(
                helper_command("elastic.uploader", str(driver.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[driver.fileno()],
                preexec_fn=die_with_parent(signal.SIGKILL),
            )
        assert self._uploader.stdout
        if not (name := self._uploader.stdout.readline().strip()):
            raise RuntimeError(f"the process that uploads commits did not start on {socket.gethostname()}")
        os.environ[SOCKET_VARIABLE] = name

    def execute_elastic(self, func: Callable[[Any], Any]) -> Any:
        """`hvd.elastic.run` exits to have the ranks started again, which Ray would take for a crash."""
        try:
            return self.execute(func)
        except SystemExit as ending:
            if isinstance(ending.__cause__, Exception):
                raise ending.__cause__ from None
            raise RuntimeError(f"the function called exit({ending.code!r})") from None

    def leave(self) -> None:
        """Ray runs no exit handlers in an actor that it kills, and the runtime has files to finish."""
        if "hvdcpp._core" in sys.modules:
            from hvdcpp._core import lifecycle, sharing

            lifecycle.shutdown()
            sharing.shut_down_all()  # torch.distributed may hold it too.
