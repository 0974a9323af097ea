"""Starts the libraries that hvdcpp is compared with. One that cannot start is refused on all ranks."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import hvdcpp.torch as hvd
from hvdcpp import _native
from hvdcpp._as_torchrun import HOOK_FOLDER
from hvdcpp._bench.libraries import Library, Mpi, OneCcl, TorchDistributed
from hvdcpp._bench.together import RefusalError, agree, first_line, host_name, on_all_ranks

_MPI_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMIX_RANK")
_PATIENCE = timedelta(seconds=120)


def _point_mpi4py_at_the_launchers_library() -> None:
    """mpi4py looks only on the loader's paths, while the runtime also looks beside the launcher."""
    if "MPI4PY_LIBMPI" not in os.environ:
        _native.probe_backends()
        if loaded := re.search(r"/.*/libmpi(ch|_cray)?\.so.*", Path("/proc/self/maps").read_text()):
            os.environ["MPI4PY_LIBMPI"] = loaded[0]


def _nccl_options() -> object:
    options = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True
    options._timeout = _PATIENCE  # torch warns if it differs from the group's.
    return options


def ranks_on_this_gpu(device: torch.device) -> list[int]:
    """A rank may see only its own GPU, so their number says nothing. torch 2.4 gives no UUID."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", (visible, device.index))
    places = hvd.allgather_object((host_name(), str(uuid)))
    return [rank for rank, place in enumerate(places) if place == places[hvd.rank()]]


class Peers:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cleanup = contextlib.ExitStack()
        self._mpi_to_finalize: Any = None
        # By the name of the peer: its version, or why it does not run.
        self.versions: dict[str, str] = {}
        self.missing: dict[str, str] = {}

    def __enter__(self) -> Peers:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        with self._cleanup:
            # Closing waits for the other ranks, so it is done only if all of them are ending too.
            if kind in (None, RefusalError):
                if dist.is_available() and dist.is_initialized():
                    dist.destroy_process_group()
                hvd.barrier()
                if self._mpi_to_finalize is not None:
                    self._mpi_to_finalize.Finalize()

    def start_all(self) -> dict[str, Library]:
        libraries: dict[str, Library] = {}
        own_starts: dict[str, Callable[[], Library]] = {"MPI": self._start_mpi, "oneCCL": self._start_ccl}
        # oneCCL comes after MPI, on which it may run.
        for name in ("MPI", "oneCCL", "Gloo", "NCCL"):
            try:
                libraries[name] = (
                    own_starts[name]() if name in own_starts else TorchDistributed(self.group(name))
                )
            except RefusalError as refusal:
                self.missing[name] = str(refusal)
        return libraries

    def our_group(self) -> dist.ProcessGroup:
        """Starts torch.distributed on the backend "hvdcpp". Call it before any peer has started."""
        agree(None if dist.is_available() else "this torch was built without torch.distributed.")
        hvd.init_process_group(timeout=_PATIENCE)
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def group(self, name: str) -> dist.ProcessGroup:
        """Starts torch.distributed on "Gloo" or "NCCL"."""
        backend = name.lower()
        if name == "Gloo":
            is_served = HOOK_FOLDER in os.environ.get("PYTHONPATH", "").split(os.pathsep)
            agree("hvdcpp stands in for it. Leave out hvdrun's --as-torchrun." if is_served else None)
            # It copies CUDA tensors through the host, and its sends would read device addresses there.
            self._need_cpu_tensors()
        else:
            agree(None if self._device.type == "cuda" else "it moves only CUDA tensors. Use --device cuda.")
            # NCCL lets ranks share a GPU if it takes them for different hosts.
            hosts = hvd.allgather_object(os.environ.get("NCCL_HOSTID"))
            own = [hosts[rank] for rank in ranks_on_this_gpu(self._device)]
            agree("it needs a GPU for each rank. Start fewer ranks." if len(set(own)) < len(own) else None)
        built_in = dist.is_available() and getattr(dist, f"is_{backend}_available")()
        agree(None if built_in else f"this torch was built without {name}.")
        if hvd.local_size() == hvd.size():
            # Gloo would look the host's name up, which fails on many laptops and in many containers.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = None if dist.is_initialized() else self._open_store()
        with on_all_ranks("it did not start", f"Name the interface in {backend.upper()}_SOCKET_IFNAME."):
            group: object
            options: dict[str, Any] = {"timeout": _PATIENCE}
            if name == "NCCL":  # hvdcpp's stream has a high priority too.
                options["pg_options"] = _nccl_options()
                # torch would take the GPU from the global rank, which is wrong if a host has spare GPUs.
                if store is not None or "device_id" in inspect.signature(dist.new_group).parameters:
                    options["device_id"] = self._device
            if store is None:
                group = dist.new_group(backend=backend, **options)
            else:
                place: dict[str, Any] = {"rank": hvd.rank(), "world_size": hvd.size()}
                dist.init_process_group(backend, store=store, **options, **place)
                group = dist.group.WORLD
            assert isinstance(group, dist.ProcessGroup)
            # NCCL connects only in its first collective.
            dist.all_reduce(torch.zeros(1, device=self._device), group=group)
        number = ".".join(map(str, torch.cuda.nccl.version())) + ", " if name == "NCCL" else ""
        self.versions[name] = f"{number}of torch {torch.__version__}"
        return group

    def _need_cpu_tensors(self) -> None:
        agree(None if self._device.type == "cpu" else "it is compared on CPU tensors only. Use --device cpu.")

    def _open_store(self) -> Any:
        stores: Any = dist  # torch's annotations hide them.
        first = hvd.rank() == 0
        if hvd.local_size() == hvd.size():
            folder = first and self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdbench-"))
            return stores.FileStore(f"{hvd.broadcast_object(folder)}/store", hvd.size())
        host = hvd.broadcast_object(host_name())
        with on_all_ranks(f"rank 0 cannot listen on {host}", "Check that the name resolves."):
            if first:
                store = stores.TCPStore(host, 0, is_master=True, timeout=_PATIENCE, wait_for_workers=False)
        port = hvd.broadcast_object(store.port if first else None)
        with on_all_ranks(f"no connection to {host}:{port}", "Check that the name resolves on all hosts."):
            if not first:
                store = stores.TCPStore(host, port, timeout=_PATIENCE)
        return store

    def _start_mpi(self) -> Mpi:
        self._need_cpu_tensors()
        launched = any(name in os.environ for name in _MPI_LAUNCHER_VARIABLES)
        agree(None if launched else "no MPI launcher started this job. Use mpirun in place of hvdrun.")
        # MPI_Init waits for all ranks, so none may call it before all have the library.
        with on_all_ranks("mpi4py did not load", "Run: pip install mpi4py"):
            import mpi4py

            _point_mpi4py_at_the_launchers_library()
            mpi4py.rc.initialize = False
            from mpi4py import MPI
        if not MPI.Is_initialized():
            MPI.Init_thread()
            self._mpi_to_finalize = MPI
        world = MPI.COMM_WORLD
        if not all(hvd.allgather_object((world.rank, world.size) == (hvd.rank(), hvd.size()))):
            raise RefusalError(
                "mpi4py's world is not this job. Name the launcher's library in MPI4PY_LIBMPI."
            )
        vendor, version = MPI.get_vendor()
        self.versions["MPI"] = f"{vendor} {'.'.join(map(str, version))}, by mpi4py {mpi4py.__version__}"
        return Mpi(MPI, world.Dup())

    def _start_ccl(self) -> OneCcl:
        self._need_cpu_tensors()
        problem = None
        try:
            path, version = _native.prepare_ccl(
                hvd.local_rank(), hvd.local_size(), hvd.local_size() < hvd.size()
            )
        except (RuntimeError, ValueError) as error:
            problem = first_line(error)
        agree(problem)
        library = OneCcl(path)
        advice = "Set CCL_LOG_LEVEL=info to see more."
        with on_all_ranks("it did not start", advice):
            identifier = library.new_id() if hvd.rank() == 0 else b""
        identifier = hvd.broadcast_object(identifier)
        with on_all_ranks("it did not start", advice):
            library.connect(identifier)
        self.versions["oneCCL"] = version
        return library
