"""Where the actors of a job with a fixed size go."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from hvdcpp.ray._ranks import create_actor
from hvdcpp.ray._settings import Resources

__all__ = ["create_placement_group"]


def create_placement_group(
    resources_per_bundle: Mapping[str, float], num_bundles: int, pg_timeout: float, pg_strategy: str
) -> tuple[PlacementGroup, list[dict[str, float]]]:
    """A placement group that is ready, and its bundles. Raises TimeoutError after `pg_timeout` seconds."""
    bundles = [dict(resources_per_bundle) for _ in range(num_bundles)]
    group = ray.util.placement_group(bundles, strategy=pg_strategy)
    try:
        if not group.wait(pg_timeout):
            free = {name: ray.available_resources().get(name, 0) for name in resources_per_bundle}
            raise TimeoutError(
                f"Ray could not place {num_bundles} bundles of {dict(resources_per_bundle)} ({pg_strategy}) "
                f"within {pg_timeout:g} s, and has {free} free. Add nodes, ask for fewer workers, or raise "
                "placement_group_timeout_s."
            )
    except BaseException:
        ray.util.remove_placement_group(group)  # Otherwise it would take the resources when they come.
        raise
    return group, bundles


class Strategy:
    """Puts `workers_per_bundle` actors into each bundle of a placement group."""

    def __init__(self, bundles: int, workers_per_bundle: int, pg_strategy: str, reuses_group: bool) -> None:
        self.placement_group: PlacementGroup | None = None
        self._created_placement_group = False  # Horovod's tests read it by this name.
        self._bundles = bundles
        self._workers_per_bundle = workers_per_bundle
        self._pg_strategy = pg_strategy
        self._reuses_group = reuses_group

    @property
    def owns_group(self) -> bool:
        return self._created_placement_group

    def create_actors(self, resources: Resources, timeout: float) -> list[Any]:
        """Raises TimeoutError. In a group that it has reused, the actors may find no room."""
        group = ray.util.get_current_placement_group() if self._reuses_group else None
        self._created_placement_group = group is None
        if group is None:
            bundle = resources.bundle(self._workers_per_bundle)
            group, _ = create_placement_group(bundle, self._bundles, timeout, self._pg_strategy)
        self.placement_group = group
        indices = [index if self._created_placement_group else -1 for index in range(self._bundles)]
        return [
            create_actor(resources, group, index)
            for index in indices
            for _ in range(self._workers_per_bundle)
        ]

    def release(self) -> None:
        group, self.placement_group = self.placement_group, None
        if group and self._created_placement_group and ray.is_initialized():
            ray.util.remove_placement_group(group)
