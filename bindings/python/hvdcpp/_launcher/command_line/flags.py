"""hvdrun's flags, and the help that lists them.

A flag that sets a variable comes from a row of `hvdcpp._settings`. The table here has the others, which fill
the fields of `Options`. After a change to either, `python tools/settings.py` rewrites docs/options.md.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, get_args

from hvdcpp._launcher.base.hosts import MAX_SLOTS, parse_host_list, read_hostfile
from hvdcpp._launcher.command_line import values
from hvdcpp._settings import IGNORED_SETTINGS, SETTINGS, Group, Number, OneOf, Setting, Switch

EXAMPLE = "hvdrun -np 4 train.py"
DEFAULT_GRACE_SECONDS = 10
DEFAULT_SLOTS_PER_HOST = 1

_EVERYDAY_GROUPS: tuple[Group, ...] = ("job", "hosts", "elastic training", "output", "information")
_TITLES: dict[Group, str] = {
    "torchrun": "flags of torchrun, accepted with --as-torchrun, also with underscores",
    "no effect": "legacy flags of horovodrun, accepted with no effect",
}
_HELP_COLUMN = 32


class Flag(NamedTuple):
    """Without `parse` it is a switch, which its `names` turn on and its `negations` turn off."""

    names: tuple[str, ...]
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] | None = None  # Raises ValueError with what it expected.
    default: str = ""  # As the help and the docs show it.
    details: str = ""  # More sentences, in Markdown, for the docs.
    words: int = 1  # How many arguments make the value. `parse` gets them joined by spaces.
    negations: tuple[str, ...] = ()
    field: str | None = None  # Of `Options`; "elastic.x" is the entry x of `Options.elastic`.
    repeats: bool = False  # The field is a list, which each use of the flag extends.
    setting: Setting | None = None  # The ranks get the value in this setting's variable.

    def variables(self, value: object) -> Mapping[str, str]:
        if self.setting is None:
            return {}
        return {self.setting.variable: str(value if self.parse else int(value != self.setting.inverts))}


class FlagValue(NamedTuple):
    """A flag's value, and what the user wrote to give it: one of its names, or its key in the config file."""

    flag: Flag
    value: Any
    spelling: str


def _flag_for(setting: Setting) -> Flag:
    """If the setting has no flag, this one has no names, and only the docs show it."""
    metavar, parse = values.parser_for(setting.flag_kind or setting.kind)
    kind, default = setting.kind, setting.default
    if default is not None and isinstance(kind, Switch):
        default = "on" if default != setting.inverts else "off"
    elif default is not None and isinstance(kind, Number) and kind.unit == "bytes":
        default = f"{default / 2**20:g} MiB"
    return Flag(
        setting.flags,
        f"{setting.help}: {', '.join(kind.names)}" if isinstance(kind, OneOf) else setting.help,
        metavar,
        parse,
        "" if default is None else str(default),
        setting.details,
        negations=setting.negations,
        setting=setting,
    )


_parse_size = values.whole_number(1, 1 << 20)

# fmt: off
MPI = Flag(("--mpi",), "the same as `--backend mpi`", field="wants_mpi",
           details="It keeps the backend `ccl`, if that is chosen. "
                   "In the config file it is `controller: mpi`.")
GLOO = Flag(("--gloo",), "shared memory and MPI carry CPU tensors", field="wants_gloo",
            details="In the config file it is `controller: gloo`.")

_FLAGS_WITHOUT_VARIABLE: dict[Group, tuple[Flag, ...]] = {
    "job": (
        Flag(("-np", "-n", "--num-proc"), "the number of ranks",
             "N", _parse_size, "one for each slot of the hosts", field="size",
             details="A rank is one process of the job, and their number is the world size. A slot is room "
                     "for one rank on a host."),
        Flag(("-m", "--module"), "run a module, as `python -m` does; its arguments follow",
             "MODULE", values.parse_module, field="module"),
        Flag(("--stdin-rank",), "the rank that reads standard input, as a debugger does",
             "RANK", values.whole_number(0, 1 << 20), "0", field="stdin_rank",
             details="With this flag, `breakpoint()` and `input()` work on that rank. See "
                     "[hvdrun](hvdrun.md)."),
        Flag(("-x",), "set an environment variable on every rank; may be repeated",
             "NAME[=VALUE]", values.parse_export, field="exports", repeats=True,
             details="With no value, it forwards the value that hvdrun has."),
        Flag(("--as-horovod",), "run a Horovod script unchanged, on hvdcpp",
             field="as_horovod",
             details="In the ranks, `import horovod.torch` and its like then give hvdcpp's modules. See "
                     "[coming from Horovod](from-horovod.md)."),
        Flag(("--as-torchrun",), "run a torch.distributed script, with hvdcpp in place of Gloo",
             field="as_torchrun",
             details="The ranks get the variables that torchrun would set, so a DDP script runs unchanged. "
                     "See [torch.distributed](torch-distributed.md)."),
        Flag(("--real-gloo",), "with `--as-torchrun`, keep torch's own Gloo", field="real_gloo"),
    ),
    "hosts": (
        Flag(("-H", "--hosts"), "the hosts, and the most ranks (slots) on each",
             "HOST:N,...", parse_host_list, "this host", field="hosts",
             details="`-H a:4,b:4` puts ranks 0 to 3 on host a, and ranks 4 to 7 on host b. Hosts are "
                     "filled in the order of the list. A job on several hosts needs ssh and [MPI](mpi.md)."),
        Flag(("-hostfile", "--hostfile"), "read the hosts from a file, with lines such as `a slots=2`",
             "FILE", read_hostfile, field="hostfile_hosts"),
        Flag(("-p", "--ssh-port"), "the ssh port of the hosts",
             "PORT", values.whole_number(1, 65535), field="ssh_port"),
        Flag(("-i", "--ssh-identity-file"), "the private ssh key for the hosts",
             "FILE", values.parse_existing_file, field="ssh_identity_file",
             details="A path with spaces or quotes needs OpenSSH 8.4."),
        Flag(("--network-interface", "--network-interfaces"), "the interfaces for traffic between hosts",
             "NAME,...", values.parse_interfaces, field="interfaces", repeats=True,
             details="Use it if the hosts have several networks. It applies to hvdrun's own connections "
                     "and to MPI, and NCCL gets it as `NCCL_SOCKET_IFNAME`. Hydra, the launcher of MPICH "
                     "and Intel MPI, takes only the first name. The flag may be repeated."),
    ),
    "elastic training": (
        Flag(("--min-np", "--min-num-proc"), "restart after a failure, on at least N ranks",
             "N", _parse_size, field="elastic.min_size",
             details="This makes the job [elastic](elastic.md). With a discovery script, it defaults to "
                     "the value of `-np`."),
        Flag(("--host-discovery-script",), "a command that prints the available hosts, as HOST:N lines",
             "COMMAND", values.parse_command, field="elastic.discovery_script",
             details="hvdrun runs it every second, and the job grows and shrinks with its answer. This "
                     "also makes the job elastic."),
        Flag(("--state-dir",), "save each commit of the training state there, and resume from it",
             "DIR", values.parse_path, field="elastic.state_directory",
             details="A commit is the checkpoint that `state.commit()` makes. The directory is on hvdrun's "
                     "host. This flag alone restarts nothing."),
    ),
    "output": (
        Flag(("--output-filename",), "also keep each rank's output in DIR/rank.N/",
             "DIR", values.parse_path, field="log_directory",
             details="Each rank gets the files `stdout` and `stderr` there, on hvdrun's host."),
        Flag(("--verbose",), "print where the ranks run, and mpirun's command line", field="verbose"),
    ),
    "information": (
        Flag(("-cb", "--check-build"), "show which backends and libraries are found", field="check_build"),
        Flag(("-v", "--version"), "show the version", field="show_version"),
        Flag(("-h", "--help"), "show the everyday flags", field="show_help"),
        Flag(("--help-all",), "also show limits, tuning, torchrun's and legacy flags", field="show_all_help"),
    ),
    "time limits and checks": (
        Flag(("--grace-period",), "how long the ranks get to end after SIGTERM",
             "SECONDS", values.parse_seconds, str(DEFAULT_GRACE_SECONDS), field="grace_seconds",
             details="When hvdrun gets SIGTERM, it passes the signal on, and kills the ranks that still "
                     "run after this time."),
    ),
    "elastic limits": (
        Flag(("--max-np", "--max-num-proc"), "the most ranks that the job grows to",
             "N", _parse_size, "no limit", field="elastic.max_size"),
        Flag(("--slots-per-host",), "the slots of a host that the discovery script prints without :N",
             "N", values.whole_number(1, MAX_SLOTS), str(DEFAULT_SLOTS_PER_HOST),
             field="elastic.slots_per_host"),
        Flag(("--reset-limit",), "give up after N restarts",
             "N", values.whole_number(0), "no limit", field="elastic.reset_limit",
             details="Restarts count whether a failure or a change of hosts has caused them."),
        Flag(("--blacklist-cooldown-range",), "the seconds until a failed host is used again",
             "MIN MAX", values.parse_cooldown_range, "never", words=2, field="elastic.cooldown_range",
             details="A host on which a rank has failed is blacklisted. The wait doubles with each of its "
                     "failures, and stays between MIN and MAX seconds."),
    ),
    "torchrun": (
        Flag(("--nproc-per-node",), "the ranks on each host: a number, cpu, gpu or auto",
             "N", values.parse_ranks_per_host, field="torchrun.nproc_per_node",
             details="`cpu` is the number of cores of hvdrun's host, and `gpu` the number of its GPUs. "
                     "`auto` is `gpu` if the host has any, and otherwise `cpu`."),
        Flag(("--nnodes",), "use the first N of the listed hosts",
             "N", values.parse_host_count, "all", field="torchrun.nnodes"),
        Flag(("--node-rank",), "must be 0, since one hvdrun starts all hosts",
             "0", values.whole_number(0), field="torchrun.node_rank"),
        Flag(("--standalone",), "choose a free port, as hvdrun does anyway"),
        Flag(("--master-addr", "--local-addr"), "the address of rank 0's host",
             "ADDRESS", values.parse_word, "one that the other hosts reach", field="torchrun.master_addr"),
        Flag(("--master-port",), "the port of torch's store",
             "PORT", values.whole_number(0, 65535), "a free one", field="torchrun.master_port",
             details="The store is the key-value server through which torch.distributed's ranks find each "
                     "other."),
        Flag(("--max-restarts",), "start all ranks again after a failure, up to N times",
             "N", values.whole_number(0), "0", field="torchrun.max_restarts"),
        Flag(("--rdzv-id",), "the value of TORCHELASTIC_RUN_ID",
             "ID", values.parse_word, "random", field="torchrun.run_id"),
        Flag(("--role",), "the value of ROLE_NAME",
             "NAME", values.parse_word, "default", field="torchrun.role"),
        Flag(("--no-python",), "run even a .py file as a program of its own", field="torchrun.no_python"),
        Flag(("--run-path",), "run the script under hvdrun's Python, as hvdrun does anyway"),
        Flag(("--log-dir",), "the same as `--output-filename`",
             "DIR", values.parse_path, field="log_directory"),
        Flag(("--shutdown-timeout",), "the same as `--grace-period`",
             "SECONDS", values.parse_seconds, field="grace_seconds"),
        Flag(("--rdzv-backend", "--rdzv-endpoint", "--rdzv-conf"),
             "no effect: hvdrun connects the ranks itself", "VALUE", str, field="torchrun.unused"),
        Flag(("--tee", "-t"), "no effect: hvdrun always shows the output",
             "VALUE", str, field="torchrun.unused"),
        Flag(("--monitor-interval", "--start-method", "--exit-barrier-timeout", "--event-log-handler"),
             "no effect: they tune torchrun's agent", "VALUE", str, field="torchrun.unused"),
    ),
    "tuning": (
        Flag(("--config-file",), "read settings from horovodrun's YAML file",
             "FILE", values.parse_path, field="config_file",
             details="See [The config file](#the-config-file)."),
    ),
    "MPI": (
        MPI,
        Flag(("--mpi-args",), "more arguments for mpirun, as one string",
             "ARGS", values.parse_words, field="mpi_arguments", repeats=True,
             details="The string is split as a shell would split it. On one host the flag needs `--mpi`."),
        Flag(("--binding-args",), "arguments for mpirun that bind ranks to cores, as one string",
             "ARGS", values.parse_words, field="mpi_arguments", repeats=True,
             details="It works as `--mpi-args` does, and turns off hvdrun's own binding."),
        Flag(("--tcp",), "use TCP between hosts, even if they have InfiniBand",
             field="wants_tcp",
             details="It keeps MPI on TCP, and sets `NCCL_IB_DISABLE=1` for NCCL."),
    ),
    "logging": (
        Flag(("-prefix-timestamp", "--prefix-output-with-timestamp"),
             "start each line of output with the time",
             field="shows_time"),
    ),
    "no effect": (
        GLOO,
        Flag(("--disable-cache",), "hosts are checked at every start"),
    ),
}
# fmt: on

REFUSED_FLAGS = {
    "--jsrun": "hvdrun cannot drive jsrun; run `jsrun python train.py` itself, or list the hosts with -H",
    **dict.fromkeys(
        ("--bind-to", "-bind-to"),
        "hvdrun binds ranks unless `--no-bind` is given; `--binding-args` hands flags to mpirun",
    ),
    # Those of torchrun.
    **dict.fromkeys(
        ("-r", "--redirects", "--logs-specs", "--duplicate-stdout-filters", "--duplicate-stderr-filters"),
        "hvdrun shows all output; `--output-filename DIR` also keeps each rank's in files",
    ),
    "--local-ranks-filter": "hvdrun shows all ranks' output; each line starts with its rank, so use grep",
    "--log-line-prefix-template": "each line starts with its rank, and `-prefix-timestamp` adds the time",
    "--signals-to-handle": "leave it out; hvdrun passes on SIGTERM, SIGINT, SIGUSR1 and SIGUSR2",
    "--numa-binding": "leave it out; hvdrun binds ranks to NUMA nodes unless `--no-bind` is given",
    "--virtual-local-rank": "set CUDA_VISIBLE_DEVICES from LOCAL_RANK in a wrapper script",
}

ONE_HVDRUN = "run hvdrun on one host only, and list all with -H a:N,b:N"

# What to do in place of a flag of torchrun, in a job without --as-torchrun.
TORCHRUN_ADVICE = {
    "--nproc-per-node": "give the number of ranks with -np N, or that of each host with -H a:N,b:N",
    **dict.fromkeys(("--nnodes", "--node-rank"), ONE_HVDRUN),
    "--max-restarts": "--min-np N restarts the ranks after a failure, and --reset-limit N says how often",
    **dict.fromkeys(("--log-dir", "--tee"), "--output-filename DIR keeps each rank's output"),
    "--shutdown-timeout": "use --grace-period",
}

FLAGS_BY_GROUP: dict[Group, tuple[Flag, ...]] = {
    group: (
        *_FLAGS_WITHOUT_VARIABLE.get(group, ()),
        *(
            _flag_for(setting)
            for setting in (*SETTINGS.values(), *IGNORED_SETTINGS)
            if setting.group == group
        ),
    )
    for group in get_args(Group)
}
ALL_FLAGS = tuple(flag for flags in FLAGS_BY_GROUP.values() for flag in flags if flag.names)


def help_text(shows_all: bool) -> str:
    lines = [
        "usage: hvdrun -np N [flags] COMMAND [ARGUMENT...]",
        "",
        "Runs N ranks of a command. A .py file runs under hvdrun's own Python.",
        "",
        f"  {EXAMPLE}",
        "  hvdrun -np 4 -H a:2,b:2 python train.py --epochs 3",
    ]
    for group in FLAGS_BY_GROUP if shows_all else _EVERYDAY_GROUPS:
        title = _TITLES.get(group, group)
        lines += ["", f"{title}:", *(_help_entry(flag) for flag in FLAGS_BY_GROUP[group] if flag.names)]
    if shows_all:
        lines += ["", "refused:", *(_help_entry(Flag((name,), why)) for name, why in REFUSED_FLAGS.items())]
    return "\n".join(lines)


def _help_entry(flag: Flag) -> str:
    form = f"  {', '.join((*flag.names, *flag.negations))} {flag.metavar or ''}".rstrip()
    text = f"{flag.help} ({flag.default})" if flag.default else flag.help
    if len(form) + 2 > _HELP_COLUMN:
        return f"{form}\n{' ' * _HELP_COLUMN}{text}"
    return form.ljust(_HELP_COLUMN) + text
