"""Finds the slots of a Ray cluster."""

from __future__ import annotations

import math

import ray

from hvdcpp.runner.elastic.discovery import HostDiscovery

_ROUNDING = 1e-6  # 1 / 0.1 must give ten slots.


class RayHostDiscovery(HostDiscovery):
    """The default `HostDiscovery` on Ray. It counts the workers that fit on each living node.

    It does not subtract what other work uses there. `cpus_per_slot` and `gpus_per_slot` are older names of
    `cpus_per_worker` and `gpus_per_worker`.
    """

    def __init__(
        self,
        use_gpu: bool = False,
        cpus_per_worker: float = 1,
        gpus_per_worker: float | None = 1,
        *,
        cpus_per_slot: float | None = None,
        gpus_per_slot: float | None = None,
    ) -> None:
        """The last two arguments are older names of the two before."""
        self.use_gpu = use_gpu
        self.cpus_per_worker = cpus_per_slot or cpus_per_worker
        self.gpus_per_worker = gpus_per_slot or gpus_per_worker or 1

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        needs = {"CPU": self.cpus_per_worker, **({"GPU": self.gpus_per_worker} if self.use_gpu else {})}
        hosts: dict[str, int] = {}
        for node in ray.nodes():
            share = min(node["Resources"].get(name, 0) / amount for name, amount in needs.items())
            if node["alive"] and (slots := math.floor(share + _ROUNDING)):
                address = node["NodeManagerAddress"]
                hosts[address] = hosts.get(address, 0) + slots
        return hosts
