"""Turns a command line into `Options`, by the table in `flags`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, TypeVar

from hvdcpp._as_horovod import stand_in_variables
from hvdcpp._launcher.command_line.flag import Choice
from hvdcpp._launcher.command_line.flags import ALL_FLAGS, REFUSED_FLAGS
from hvdcpp._launcher.command_line.ignored import IGNORED_FLAGS, ignored_variables, no_effect_notice
from hvdcpp._launcher.command_line.usage import EXAMPLE
from hvdcpp._launcher.command_line.values import parse_backend, parse_timeout
from hvdcpp._launcher.errors import UsageError
from hvdcpp._launcher.supervision.plan import Host

_Value = TypeVar("_Value")

_FLAGS_BY_NAME = {name: flag for flag in ALL_FLAGS for name in (*flag.names, *flag.negations)}
_CONTROLLER_FIELDS = ("wants_mpi", "wants_gloo")
# For NCCL, for Open MPI, and for the two libraries that MPICH and its kin are built on.
_TCP_VARIABLES = {
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "self,tcp",
}


class Options(NamedTuple):
    command: Sequence[str]
    flag_variables: Mapping[str, str]
    elastic: Mapping[str, Any]
    notices: Sequence[str]  # Lines to print before the job starts.
    size: int | None = None
    exports: Sequence[tuple[str, str]] = ()
    as_horovod: bool = False
    grace_seconds: float = 10
    config_file: str | None = None
    hosts: Sequence[Host] = ()
    hostfile_hosts: Sequence[Host] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()
    mpi_arguments: Sequence[str] = ()
    mpirun_flags: Sequence[str] = ()  # Those that gave `mpi_arguments`.
    wants_mpi: bool = False
    wants_gloo: bool = False
    wants_tcp: bool = False
    log_directory: str | None = None
    shows_time: bool = False
    verbose: bool = False
    check_build: bool = False
    show_version: bool = False
    show_help: bool = False
    show_all_help: bool = False

    def variables(self) -> dict[str, str]:
        """What the command line adds to the ranks' environment."""
        variables = {"NCCL_SOCKET_IFNAME": ",".join(self.interfaces)} if self.interfaces else {}
        if self.wants_tcp:
            variables.update(_TCP_VARIABLES)
        variables.update(self.exports)
        if self.wants_mpi:
            variables["HVDCPP_BACKEND"] = "mpi"
        if self.as_horovod:
            variables.update(stand_in_variables({**os.environ, **variables}))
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
    choices: list[Choice] = []
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        choices.append(_take_flag(word, words))
    options = _assemble(words, choices)
    if options.show_help or options.show_all_help or options.show_version or options.check_build:
        return options
    if options.config_file:
        options = _with_config_file(options.config_file, options, choices)
    _check_job(options)
    return options


def _with_config_file(path: str, options: Options, choices: Sequence[Choice]) -> Options:
    from hvdcpp._launcher.command_line.config_file import (
        read_config,  # Few jobs have one, and PyYAML is slow to import.
    )

    from_file, notices = read_config(path)
    if options.wants_mpi or options.wants_gloo or "HVDCPP_BACKEND" in options.variables():
        from_file = [choice for choice in from_file if choice.flag.field not in _CONTROLLER_FIELDS]
    exported = dict(options.exports)
    from_file = [choice for choice in from_file if choice.flag.variable not in exported]
    return _assemble(options.command, [*from_file, *choices], notices)


def _assemble(command: Sequence[str], choices: Sequence[Choice], notices: Sequence[str] = ()) -> Options:
    """Later choices beat earlier ones."""
    fields: dict[str, Any] = {}
    variables: dict[str, str] = {}
    for flag, value, _ in choices:
        variables.update(flag.variables(value))
        if flag.field:
            fields[flag.field] = [*fields.get(flag.field, []), *value] if flag.repeats else value
    elastic = {name.removeprefix("elastic."): fields.pop(name) for name in list(fields) if "." in name}
    fields["mpirun_flags"] = sorted({name for flag, _, name in choices if flag.field == "mpi_arguments"})
    ignored = [choice.spelling for choice in choices if choice.flag in IGNORED_FLAGS]
    ignored += ignored_variables({**os.environ, **dict(fields.get("exports", ()))})
    if ignored:
        notices = [*notices, no_effect_notice(ignored)]
    return Options(command, variables, elastic, notices, **fields)


def _take_flag(word: str, rest: list[str]) -> Choice:
    name, texts = _split(word)
    if name in REFUSED_FLAGS:
        raise UsageError(f"{name}: {REFUSED_FLAGS[name]}")
    flag = _FLAGS_BY_NAME.get(name)
    if flag is None:
        raise UsageError(f"unknown flag {name!r}; {_suggestion(name)}")
    if flag.parse is None:
        if texts:
            raise UsageError(f"{name} takes no value")
        return Choice(flag, name in flag.names, name)
    while len(texts) < flag.words:
        if not rest:
            raise UsageError(f"{name} needs a value: {name} {flag.metavar}")
        texts.append(rest.pop(0))
    try:
        return Choice(flag, flag.parse(" ".join(texts)), name)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _split(word: str) -> tuple[str, list[str]]:
    """A flag's name, and the value that is attached to it, as in `-np=2` and `-p2222`."""
    name, has_value, text = word.partition("=")
    if name not in _FLAGS_BY_NAME and re.fullmatch(r"-H.+|-p[0-9]+|-i.+", word):
        return word[:2], [word[2:]]
    return name, [text] if has_value else []


def _suggestion(name: str) -> str:
    import difflib

    # horovodrun takes the start of a name for the whole. Here that would break with every new flag.
    close = [known for known in _FLAGS_BY_NAME if known.startswith(name) and len(name) > 3]
    close = close or difflib.get_close_matches(name, _FLAGS_BY_NAME, n=1, cutoff=0.7)
    return f"did you mean {' or '.join(close)}?" if close else "see hvdrun --help"


def _check_job(options: Options) -> None:
    if not options.command:
        raise UsageError(f"nothing to run; give a script or a command, as in: {EXAMPLE}")
    if options.size is None and not (options.hosts or options.hostfile_hosts or options.elastic):
        raise UsageError(f"give the number of ranks before the command, as in: {EXAMPLE}")
    if options.hosts and options.hostfile_hosts:
        raise UsageError("give either -H or --hostfile, not both")
    if options.wants_mpi and options.wants_gloo:
        raise UsageError("give either --mpi or --gloo, not both")
    if options.wants_mpi and options.backend() != "mpi":
        raise UsageError(f"--mpi contradicts --backend {options.backend()}; give one of them")
