"""The `hvdrun` command."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence

from hvdcpp import __version__
from hvdcpp._as_horovod import HOROVOD_VERSION
from hvdcpp._launcher.base.errors import LaunchError, say
from hvdcpp._launcher.base.hosts import Host, fill
from hvdcpp._launcher.base.loop import keep_threads_small
from hvdcpp._launcher.command_line.flags import help_text
from hvdcpp._launcher.command_line.options import Options, parse_options
from hvdcpp._launcher.starters.builder import JobBuilder
from hvdcpp._launcher.supervision.job import Job
from hvdcpp._limits import Limits, advice


def main(arguments: Sequence[str] | None = None, is_horovodrun: bool = False) -> int:
    """Run hvdrun and return its exit code. Call it from the main thread.

    As `horovodrun` it answers questions in Horovod's form, since programs read those answers.
    """
    _open_missing_standard_streams()
    try:
        options = parse_options(sys.argv[1:] if arguments is None else arguments)
        if options.show_help or options.show_all_help:
            print(help_text(options.show_all_help))
        elif options.show_version:
            print(HOROVOD_VERSION if is_horovodrun else __version__)
        elif options.check_build:
            from hvdcpp._launcher.check_build import build_report, horovod_report

            print(horovod_report() if is_horovodrun else build_report())
        else:
            return _run(options)
    except LaunchError as error:
        say(str(error))
        return error.exit_code
    except MemoryError as error:
        hint = advice(Limits.of().on_memory()) or "; see `ulimit -a`"
        say(f"{str(error) or 'ran out of memory'}{hint}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(options: Options) -> int:
    keep_threads_small()
    for notice in options.notices:
        say(notice)
    jobs = JobBuilder(options)
    if options.elastic or options.torchrun.get("max_restarts"):
        from hvdcpp._launcher.elastic.supervisor import Supervisor  # Other jobs do not pay for this import.

        return Supervisor(options, jobs).run()
    listed = options.hosts or options.hostfile_hosts
    if not listed:
        assert options.size is not None
        listed = [Host(socket.gethostname(), options.size)]
    return Job(*jobs.prepare(fill(listed, options.size))).run()


def _open_missing_standard_streams() -> None:
    """Otherwise a socket would take the number of a closed stream, and get the output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
