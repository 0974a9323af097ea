"""Turns a command line into `Options`, by the table in `flags`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hvdcpp._as_horovod import put_first, stand_in_variables
from hvdcpp._as_torchrun import HOOK_FOLDER
from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.command_line.flags import (
    ALL_FLAGS,
    DEFAULT_GRACE_SECONDS,
    EXAMPLE,
    FLAGS_BY_GROUP,
    REFUSED_FLAGS,
    Flag,
    FlagValue,
)
from hvdcpp._launcher.command_line.torchrun import refuse_torchrun_flags, translate
from hvdcpp._settings import SETTINGS, chosen_backend, ignored_variables, no_effect_notice

_BACKEND_VARIABLE = SETTINGS["backend"].variable
_FLAGS_BY_NAME = {name: flag for flag in ALL_FLAGS for name in (*flag.names, *flag.negations)}
_TORCHRUN_NAMES = [name for flag in FLAGS_BY_GROUP["torchrun"] for name in flag.names]
_CONTROLLER_FIELDS = ("wants_mpi", "wants_gloo")
# What --tcp sets: for NCCL, for Open MPI, and for libfabric and UCX, on which MPICH and its kin are built.
_TCP_VARIABLES = {
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "self,tcp",
}


class Options(NamedTuple):
    """What the command line and the config file ask for. A flag fills the field that it names."""

    command: Sequence[str]
    flag_variables: Mapping[str, str]  # From the flags that stand for a setting.
    elastic: Mapping[str, Any]
    torchrun: Mapping[str, Any]
    notices: Sequence[str]  # Lines to print before the job starts.
    size: int | None = None
    module: str | None = None  # `command` runs it.
    stdin_rank: int | None = None
    exports: Sequence[tuple[str, str]] = ()
    as_horovod: bool = False
    as_torchrun: bool = False
    real_gloo: bool = False
    grace_seconds: float = DEFAULT_GRACE_SECONDS
    config_file: str | None = None
    hosts: Sequence[Host] = ()
    hostfile_hosts: Sequence[Host] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()
    mpi_arguments: Sequence[str] = ()
    mpirun_flags: Sequence[str] = ()  # The flags that gave `mpi_arguments`.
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
        if self.interfaces and self.as_torchrun:
            variables["GLOO_SOCKET_IFNAME"] = ",".join(self.interfaces)
        if (
            self.interfaces
            and chosen_backend({**os.environ, **dict(self.exports), **self.flag_variables}) == "ccl"
        ):
            variables["CCL_KVS_IFACE"] = variables["FI_TCP_IFACE"] = self.interfaces[0]
        if self.wants_tcp:
            variables.update(_TCP_VARIABLES)
        variables.update(self.exports)
        # To Horovod, --mpi names only the controller, and oneCCL needs that one.
        if chosen_backend({**os.environ, **variables}) == "ccl":
            variables[_BACKEND_VARIABLE] = "ccl"
        elif self.wants_mpi:
            variables[_BACKEND_VARIABLE] = "mpi"
        if self.as_horovod:
            variables.update(stand_in_variables({**os.environ, **variables}))
        if self.as_torchrun and not self.real_gloo:
            variables["PYTHONPATH"] = put_first(HOOK_FOLDER, {**os.environ, **variables}.get("PYTHONPATH"))
        return {**variables, **self.flag_variables}

    def setting(self, variable: str) -> str | None:
        """A variable as the ranks will see it."""
        return self.variables().get(variable, os.environ.get(variable))

    def value(self, name: str) -> Any:
        """The value that the ranks get for a setting in `SETTINGS`. Raises UsageError."""
        setting = SETTINGS[name]
        try:
            return setting.read({**os.environ, **self.variables()})
        except ValueError as error:
            raise UsageError(f"{setting.variable}: {error}") from None


def parse_options(arguments: Sequence[str]) -> Options:
    """The command starts at the first word that is no flag, after `--`, or at `-m`.

    argparse would not do: it refuses values that start with a dash, as those of --mpi-args do.
    """
    given, command = _take_flags(list(arguments))
    options = _assemble(command, given)
    if options.show_help or options.show_all_help or options.show_version or options.check_build:
        return options
    if options.config_file:
        options = _with_config_file(options.config_file, options, given)
    if options.as_torchrun:
        options = translate(options, given)
    else:
        refuse_torchrun_flags(given)
    _check_job(options)
    return options


def _take_flags(words: list[str]) -> tuple[list[FlagValue], list[str]]:
    """The flags, and the command that follows them."""
    given: list[FlagValue] = []
    module_switch = None  # torchrun's -m takes no value, so more flags may follow it.
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        if word in ("-m", "--module") and any(each.flag.field == "as_torchrun" for each in given):
            module_switch = word
            continue
        given.append(_take_flag(word, words))
        if given[-1].flag.field == "module":
            return given, [sys.executable, "-m", given[-1].value, *words]
    if module_switch:
        given.append(_take_flag(module_switch, words))
        return given, [sys.executable, "-m", given[-1].value, *words]
    return given, words


def _with_config_file(path: str, options: Options, given: Sequence[FlagValue]) -> Options:
    # Imported here, because few jobs have a config file and PyYAML is slow to import.
    from hvdcpp._launcher.command_line.config_file import read_config

    from_file, notices = read_config(path)
    if options.wants_mpi or options.wants_gloo or _BACKEND_VARIABLE in options.variables():
        from_file = [each for each in from_file if each.flag.field not in _CONTROLLER_FIELDS]
    exported = dict(options.exports)
    from_file = [each for each in from_file if exported.keys().isdisjoint(each.flag.variables(each.value))]
    return _assemble(options.command, [*from_file, *given], notices)


def _assemble(command: Sequence[str], given: Sequence[FlagValue], notices: Sequence[str] = ()) -> Options:
    """A later value overrides an earlier one of the same flag."""
    fields: dict[str, Any] = {}
    variables: dict[str, str] = {}
    for flag, value, _ in given:
        variables.update(flag.variables(value))
        if flag.field:
            fields[flag.field] = [*fields.get(flag.field, []), *value] if flag.repeats else value
    elastic, torchrun = (
        {name.removeprefix(prefix): fields.pop(name) for name in list(fields) if name.startswith(prefix)}
        for prefix in ("elastic.", "torchrun.")
    )
    fields["mpirun_flags"] = sorted({name for flag, _, name in given if flag.field == "mpi_arguments"})
    ignored = [each.spelling for each in given if each.flag in FLAGS_BY_GROUP["no effect"]]
    backend = {name: value for name, value in variables.items() if name == _BACKEND_VARIABLE}
    ignored += ignored_variables({**os.environ, **dict(fields.get("exports", ())), **backend})
    if ignored:
        notices = [*notices, no_effect_notice(ignored)]
    return Options(command, variables, elastic, torchrun, notices, **fields)


def _take_flag(word: str, rest: list[str]) -> FlagValue:
    name, texts = _split(word)
    if why := REFUSED_FLAGS.get(name.replace("_", "-")):
        raise UsageError(f"{name}: {why}")
    flag = _FLAGS_BY_NAME.get(name) or _torchrun_flag(name)
    if flag is None:
        raise UsageError(f"unknown flag {name!r}; {_suggestion(name)}")
    if flag.parse is None:
        if texts:
            raise UsageError(f"{name} takes no value")
        return FlagValue(flag, name not in flag.negations, name)
    while len(texts) < flag.words:
        if not rest:
            raise UsageError(f"{name} needs a value: {name} {flag.metavar}")
        texts.append(rest.pop(0))
    try:
        return FlagValue(flag, flag.parse(" ".join(texts)), name)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _torchrun_flag(spelling: str) -> Flag | None:
    """torchrun also takes underscores and abbreviations, and `--nproc` is common."""
    names = [name for name in _FLAGS_BY_NAME if name.startswith(spelling.replace("_", "-"))]
    return _FLAGS_BY_NAME[names[0]] if len(names) == 1 and names[0] in _TORCHRUN_NAMES else None


def _split(word: str) -> tuple[str, list[str]]:
    """A flag's name, and the value that is attached to it, as in `-np=2` and `-p2222`."""
    name, has_value, text = word.partition("=")
    if name not in _FLAGS_BY_NAME and re.fullmatch(r"-H.+|-p[0-9]+|-i.+", word):
        return word[:2], [word[2:]]
    return name, [text] if has_value else []


def _suggestion(name: str) -> str:
    import difflib

    # horovodrun accepts abbreviations. Here they are only suggested: a new flag could make one ambiguous.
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
    if options.wants_mpi and options.value("backend") not in ("mpi", "ccl"):
        raise UsageError(f"--mpi contradicts --backend {options.value('backend')}; give one of them")
