"""Turns a command line into `Options`, by the table in `flags`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, TypeVar

from .errors import UsageError
from .flags import FLAGS, Flag, parse_backend, parse_timeout
from .plan import Host

_Value = TypeVar("_Value")

_FLAGS_BY_NAME = {name: flag for group in FLAGS.values() for flag in group for name in flag.names}
_EXAMPLE = "hvdrun -np 4 train.py"


class Options(NamedTuple):
    command: Sequence[str]
    flag_variables: Mapping[str, str]
    size: int | None = None
    exports: Sequence[tuple[str, str]] = ()
    grace_seconds: float = 10
    hosts: Sequence[Host] = ()
    hostfile_hosts: Sequence[Host] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()
    mpi_arguments: Sequence[str] = ()
    wants_mpi: bool = False
    verbose: bool = False
    check_build: bool = False
    show_version: bool = False
    show_help: bool = False

    def variables(self) -> dict[str, str]:
        """What the command line adds to the ranks' environment."""
        variables = {"NCCL_SOCKET_IFNAME": ",".join(self.interfaces)} if self.interfaces else {}
        variables.update(self.exports)
        if self.wants_mpi:
            variables["HVDCPP_BACKEND"] = "mpi"
        return {**variables, **self.flag_variables}

    def setting(self, variable: str) -> str | None:
        """A variable as the ranks will see it."""
        return self.variables().get(variable, os.environ.get(variable))

    def backend(self) -> str:
        return self._parsed_setting("HVDCPP_BACKEND", parse_backend, default="auto")

    def start_seconds(self) -> float:
        return self._parsed_setting("HOROVOD_START_TIMEOUT", parse_timeout, default="30")

    def _parsed_setting(self, variable: str, parse: Callable[[str], _Value], default: str) -> _Value:
        try:
            return parse(self.setting(variable) or default)
        except ValueError as error:
            raise UsageError(f"{variable}: {error}") from None


def parse_options(arguments: Sequence[str]) -> Options:
    """The command starts at the first word that is no flag, or after `--`.

    argparse would not do: it refuses values that start with a dash, as those of --mpi-args do.
    """
    words = list(arguments)
    fields: dict[str, Any] = {}
    variables: dict[str, str] = {}
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        flag, value = _take_flag(word, words)
        if flag.variable:
            variables[flag.variable] = str(value)
        if flag.field:
            fields[flag.field] = [*fields.get(flag.field, []), *value] if flag.repeats else value
    options = Options(words, variables, **fields)
    if not (options.show_help or options.show_version or options.check_build):
        _check_job(options)
    return options


def help_text() -> str:
    lines = [
        "usage: hvdrun -np N [flags] COMMAND [ARGUMENT...]",
        "",
        "Runs N ranks of a command. A .py file runs under hvdrun's own Python.",
        "",
        f"  {_EXAMPLE}",
        "  hvdrun -np 4 -H a:2,b:2 python train.py --epochs 3",
    ]
    for title, flags in FLAGS.items():
        lines += ["", f"{title}:"]
        for flag in flags:
            lines.append(f"  {', '.join(flag.names)} {flag.metavar or ''}".rstrip())
            lines.append(f"      {flag.help}")
    return "\n".join(lines)


def _take_flag(word: str, rest: list[str]) -> tuple[Flag, Any]:
    name, has_value, text = word.partition("=")
    flag = _FLAGS_BY_NAME.get(name)
    if flag is None:
        raise UsageError(f"unknown flag {name!r}; {_suggestion(name)}")
    if flag.parse is None:
        if has_value:
            raise UsageError(f"{name} takes no value")
        return flag, True
    if not has_value and not rest:
        raise UsageError(f"{name} needs a value: {name} {flag.metavar}")
    try:
        return flag, flag.parse(text if has_value else rest.pop(0))
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _suggestion(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, _FLAGS_BY_NAME, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else "see hvdrun --help"


def _check_job(options: Options) -> None:
    if not options.command:
        raise UsageError(f"nothing to run; give a script or a command, as in: {_EXAMPLE}")
    if options.size is None and not (options.hosts or options.hostfile_hosts):
        raise UsageError(f"give the number of ranks before the command, as in: {_EXAMPLE}")
    if options.hosts and options.hostfile_hosts:
        raise UsageError("give either -H or --hostfile, not both")
    if options.wants_mpi and options.backend() != "mpi":
        raise UsageError(f"--mpi contradicts --backend {options.backend()}; give one of them")
