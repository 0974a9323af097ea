"""The `hvdrun` command."""

from __future__ import annotations

import os
import resource
import shlex
import signal
import socket
import sys
from collections.abc import Sequence

from .. import __version__
from .errors import LaunchError, UsageError
from .hosts import fill
from .job import Job, Starter
from .local import LocalStarter
from .network import merge_local_names
from .options import Options, help_text, parse_options
from .plan import Host, Plan, resolve_command


def main(arguments: Sequence[str] | None = None) -> int:
    """Run hvdrun and return its exit code. Call it from the main thread."""
    _open_missing_standard_streams()
    try:
        options = parse_options(sys.argv[1:] if arguments is None else arguments)
        if options.show_help:
            print(help_text())
        elif options.show_version:
            print(__version__)
        elif options.check_build:
            from .check_build import build_report

            print(build_report())
        else:
            return _run(options)
    except LaunchError as error:
        _say(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(options: Options) -> int:
    command = resolve_command(options.command, options.setting("PATH"))
    hosts, local_name = _choose_hosts(options)
    _allow_open_files(ranks=sum(host.slots for host in hosts))
    variables = options.variables()
    starter: Starter
    if options.backend() == "mpi" or [host.name for host in hosts] != [local_name]:
        # Imported here, so that a job on one host does not pay for it.
        from .cluster.launch import forwarded_variables, prepare

        variables = {**forwarded_variables(os.environ), **variables}
        starter = mpi_starter = prepare(options, hosts, local_name)
        if options.verbose:
            _say(shlex.join(mpi_starter.command))
    else:
        starter = LocalStarter()
        if options.mpi_arguments:
            _say("--mpi-args has no effect: this job needs no mpirun (--backend mpi would use it)")
    if options.verbose:
        _say(f"running {shlex.join(command)} on {', '.join(f'{name}:{slots}' for name, slots in hosts)}")
    return Job(Plan(command, hosts, variables, options.grace_seconds), starter).run()


def _choose_hosts(options: Options) -> tuple[list[Host], str | None]:
    """The hosts that get ranks, and the name of this host if it is on the list."""
    listed = options.hosts or options.hostfile_hosts
    if not listed:
        assert options.size is not None
        return [Host(socket.gethostname(), options.size)], socket.gethostname()
    hosts, local_name = merge_local_names(fill(listed, options.size))
    if len(hosts) > 1 and options.backend() == "shm":
        raise UsageError(f"the shm backend cannot span {len(hosts)} hosts; use --backend auto")
    return hosts, local_name


def _allow_open_files(ranks: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 4 * ranks + 64
    if soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))


def _open_missing_standard_streams() -> None:
    """Otherwise a socket would take the number of a closed stream, and get the output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _say(message: str) -> None:
    print(f"hvdrun: {message}", file=sys.stderr, flush=True)
