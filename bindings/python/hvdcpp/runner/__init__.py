"""Starting a job from Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle

from hvdcpp._launcher.call.caller import call_on_ranks

__all__ = ["run"]

_Result = TypeVar("_Result")


def run(
    func: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | os.PathLike[str] | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: str | os.PathLike[str] | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    as_torchrun: bool = False,
) -> list[_Result]:
    """Call `func(*args, **kwargs)` in `np` new processes, and return the results in rank order.

    This is hvdrun as a function. `func` calls `hvd.init()` itself. It is sent by cloudpickle, so it may be
    defined in a notebook. `executable` is the Python that the ranks run, by default this one.

    The other arguments are hvdrun's flags of the same names; see docs/options.md. `np`, `min_np` and `max_np`
    are short for `num_proc`, `min_num_proc` and `max_num_proc`. `slots` is `--slots-per-host`,
    `cooldown_range` is `--blacklist-cooldown-range`, `use_mpi` is `--mpi`, and `use_gloo` is `--gloo`.

    If a rank fails, it raises `RuntimeError` with that rank's traceback. Bad arguments raise `ValueError`.
    """
    if not callable(func):
        raise ValueError(f"run: func is {func!r:.80}. Pass the function itself, and its arguments in args=.")
    if hosts is not None and hostfile is not None:
        raise ValueError("run: pass either hosts or hostfile, not both.")
    if use_gloo and use_mpi:
        raise ValueError("run: pass either use_gloo or use_mpi, not both.")
    if not (network_interfaces is None or isinstance(network_interfaces, str)):
        network_interfaces = ",".join(network_interfaces)
    values = {
        "--num-proc": num_proc if np is None else np,
        "--min-np": min_num_proc if min_np is None else min_np,
        "--max-np": max_num_proc if max_np is None else max_np,
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--host-discovery-script": host_discovery_script,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interfaces": network_interface or network_interfaces or None,
    }
    switches = {"--disable-cache": disable_cache, "--verbose": verbose, "--gloo": use_gloo, "--mpi": use_mpi}
    switches["--as-torchrun"] = as_torchrun
    flags = [f"{name}={value}" for name, value in values.items() if value is not None]
    flags += [name for name, is_on in switches.items() if is_on]
    if cooldown_range is not None:
        if len(cooldown_range) != 2:
            raise ValueError(
                f"run: cooldown_range is {cooldown_range!r}. Pass the least and the most seconds."
            )
        flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    return call_on_ranks(
        cloudpickle.dumps((func, tuple(args), dict(kwargs or {}))),
        flags,
        os.fspath(executable or sys.executable),
        spans_hosts=any((hosts, hostfile, host_discovery_script)),
    )
