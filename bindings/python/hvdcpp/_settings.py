"""The table of settings: everything that an environment variable can choose.

To add a setting, add a row to `SETTINGS` and run `python tools/settings.py`. hvdrun takes its flag, its key
in the config file and its help from the row. The tool writes the C++ fields, the code that fills them, and
docs/options.md. Flags that have no variable are in `_launcher/command_line/flags.py`.

Only the standard library is used here, because both hvdrun and the ranks import this module.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Union

# What C's strtod accepts, but for infinity and NaN. The runtime reads numbers with strtod.
_DECIMAL = r"(?ai)\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?"
_HEXADECIMAL = r"(?ai)\s*[+-]?0x([\da-f]+\.?[\da-f]*|\.[\da-f]+)(p[+-]?\d+)?"


def parse_number(text: str) -> float:
    """The number that the runtime would see in `text`. If there is none it is NaN, which lies in no range."""
    try:
        if re.fullmatch(_HEXADECIMAL, text):
            return float.fromhex(text)
    except OverflowError:
        return math.inf
    return float(text) if re.fullmatch(_DECIMAL, text) else math.nan


# The kinds of value. Each `parse` reads a variable as core/options.cpp does, and raises ValueError with what
# it expected. tests/core/setting_spellings.inc holds the spellings on which both are tested.


class Number(NamedTuple):
    """A number from 0 to `highest`. A count or a number of bytes is rounded down."""

    unit: Literal["count", "bytes", "seconds", "milliseconds", "fraction"]
    highest: float = math.inf
    cpp_type: str = "size_t"  # Of a count or a number of bytes.
    allows_zero: bool = True

    def parse(self, text: str) -> float:
        number = parse_number(text)
        if not 0 <= number <= self.highest or (number == 0 and not self.allows_zero):
            lowest = "from 0" if self.allows_zero else "above 0 and up"
            raise ValueError(f"expected a number {lowest} to {self.highest:g}, got {text!r}")
        return int(number) if self.unit in ("count", "bytes") else number


class Switch(NamedTuple):
    def parse(self, text: str) -> bool:
        if text.lower() in ("1", "on", "true", "yes"):
            return True
        if text.lower() in ("0", "off", "false", "no"):
            return False
        raise ValueError(f"expected 1 (on) or 0 (off), got {text!r}")


class OneOf(NamedTuple):
    """One of some names, in any case. They are in the order of the C++ enums that stand for them."""

    names: tuple[str, ...]
    core_enum: str
    api_enum: str

    def parse(self, text: str) -> str:
        for name in self.names:
            if name.lower() == text.lower():
                return name
        raise ValueError(f"expected one of {', '.join(self.names)}, got {text!r}")


class Text(NamedTuple):
    def parse(self, text: str) -> str:
        return text


class FilePath(Text):
    pass


Kind = Union[Number, Switch, OneOf, Text]

# The headings of `hvdrun --help-all` and of docs/options.md.
Group = Literal[
    "job",
    "hosts",
    "elastic training",
    "output",
    "information",
    "time limits and checks",
    "elastic limits",
    "torchrun",
    "tuning",
    "MPI",
    "logging",
    "no effect",
]


class Setting(NamedTuple):
    name: str  # Also the name of its C++ fields.
    variable: str
    kind: Kind
    default: Any  # In the variable's unit.
    group: Group
    help: str  # One phrase, for --help, the docs and the C++ comments.
    details: str = ""  # More sentences, in Markdown, for the docs and the C++ comments.
    # What `core::Options::from_environment` does with the variable:
    #   "public"  fills a field of core::Options, which a field of hvd::Options can override;
    #   "core"    fills a field of core::Options;
    #   "local"   fills a local constant, for the code below it to use;
    #   None      nothing, since the launcher or the code that needs the value reads it.
    cpp: Literal["public", "core", "local"] | None = None
    flags: tuple[str, ...] = ()
    flag_kind: Kind | None = None  # If the flag is stricter than the variable.
    negations: tuple[str, ...] = ()  # The flags that turn a switch off.
    inverts: bool = False  # The flags, the key and the help say the opposite of the variable.
    key: str | None = None  # In the config file, as "section.name".

    def read(self, environment: Mapping[str, str]) -> Any:
        """The value that `environment` gives it. An empty variable counts as unset. Raises ValueError."""
        text = environment.get(self.variable)
        return self.kind.parse(text) if text else self.default


_SECONDS = Number("seconds", 1e9)
_TIMEOUT = _SECONDS._replace(allows_zero=False)

# The "public" rows are in the order of their fields in hvd::Options. Programs initialise those fields in that
# order, so a new one goes after all the others.
# fmt: off
_ROWS = (
    Setting("backend", "HVDCPP_BACKEND", OneOf(("auto", "shm", "mpi", "ccl"), "BackendChoice", "Backend"),
            "auto", "job", "what carries CPU tensors",
            "`auto` uses shared memory within a host and MPI between hosts. `shm` uses only shared memory, "
            "so the job must be on one host. `mpi` uses MPI within a host too. `ccl` uses "
            "[oneCCL](oneccl.md), and is the default if `HOROVOD_CPU_OPERATIONS` is `CCL`.",
            cpp="public", flags=("--backend",)),
    Setting("fusion_threshold", "HOROVOD_FUSION_THRESHOLD", Number("bytes", 1e14), 128 << 20,
            "tuning", "the size of the largest fused operation; 0 turns fusion off",
            "Tensor fusion combines small tensors that are ready at the same time into one operation. A "
            "value below 25 MiB also limits the buckets in which an optimizer sends its gradients. It must "
            "be the same on all ranks.",
            cpp="public", flags=("--fusion-threshold-mb",), key="params.fusion_threshold_mb"),
    Setting("cache_capacity", "HOROVOD_CACHE_CAPACITY", Number("count", 1e9), 1024,
            "tuning", "how many requests a rank remembers; 0 turns the cache off",
            "Before a collective runs, each rank announces its name, shape and dtype to the others. If the "
            "same request is in the cache, the rank sends only a number.",
            cpp="public", flags=("--cache-capacity",), key="params.cache_capacity"),
    Setting("bind", "HVDCPP_BIND", Switch(), True,
            "tuning", "bind ranks to cores and NUMA nodes, where each can have its own",
            "[The guide to hvdrun](hvdrun.md) says how the cores are divided.",
            flags=("--bind",), negations=("--no-bind",), key="params.bind"),
    Setting("reduce_threads", "HVDCPP_REDUCE_THREADS", Number("count", 1024, "int"), 0,
            "tuning", "how many cores one large reduction may use; 0 is the rank's share of the host",
            "At most 8 are used, and more than one needs oneTBB.",
            cpp="public"),
    Setting("nccl_library", "HVDCPP_NCCL_LIBRARY", FilePath(), "",
            "tuning", "the path of the NCCL library",
            "By default it is [the copy that the process has loaded](gpu.md), such as torch's, or else the "
            "system's.",
            cpp="public"),
    Setting("start_timeout", "HOROVOD_START_TIMEOUT", _SECONDS, 30,
            "time limits and checks", "how long the ranks may take to start and meet",
            "The ranks meet in `hvd.init()`, so raise it if some take long to get there. The default grows "
            "by a second for each further host, up to 600. A value of 0 does not lift the limit, so the "
            "flag refuses it.",
            cpp="public", flags=("--start-timeout",), flag_kind=_TIMEOUT),
    Setting("stall_warning", "HOROVOD_STALL_CHECK_TIME_SECONDS", _SECONDS, 60,
            "time limits and checks", "warn when a rank keeps others waiting this long; 0 is never",
            "A stall is a collective that some ranks have called and others have not. The warning names "
            "the missing ranks, and repeats at this interval.",
            cpp="public", flags=("--stall-check-warning-time-seconds",),
            key="stall_check.warning_time_seconds"),
    Setting("stall_shutdown", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", _SECONDS, 1800,
            "time limits and checks", "fail when a rank keeps others waiting this long; 0 is never",
            "Raise it if one rank works alone for longer, as in a long evaluation. In C++, the error is a "
            "`StallError`.",
            cpp="public", flags=("--stall-check-shutdown-time-seconds",),
            key="stall_check.shutdown_time_seconds"),
    Setting("disables_stall_check", "HOROVOD_STALL_CHECK_DISABLE", Switch(), False,
            "time limits and checks", "watch for ranks that keep the others waiting",
            "Turning it off sets the times for the warning and for the failure to 0, so ranks wait for "
            "ever.",
            cpp="local", flags=("--stall-check",), negations=("--no-stall-check",), inverts=True,
            key="stall_check.enabled"),
    Setting("check_deadlock", "HVDCPP_CHECK_DEADLOCK", Switch(), True,
            "time limits and checks", "fail at once when all ranks wait for different things",
            "Such ranks have called different collectives, and none of them could go on. In C++, the error "
            "is a `DeadlockError`.",
            cpp="public"),
    Setting("replica_check", "HVDCPP_CHECK_REPLICAS",
            OneOf(("error", "warn", "off"), "ReplicaCheck", "ReplicaCheck"), "error",
            "time limits and checks", "what happens when the ranks' weights differ",
            "In data-parallel training all ranks must hold the same weights, so a wrapped optimizer "
            "compares checksums of them from time to time. Under `--as-horovod` the default is `warn`.",
            cpp="public"),
    Setting("timeline", "HOROVOD_TIMELINE", FilePath(), "",
            "output", "the file for a trace that Perfetto opens",
            "Rank 0 writes [a timeline](timeline.md) of all ranks' collectives there, from the start of "
            "the job.",
            cpp="public", flags=("--timeline-filename",), key="timeline.filename"),
    Setting("report", "HVDCPP_REPORT", Switch(), False,
            "output", "end with a table of the time spent in communication",
            "Each rank sends hvdrun its figures when it shuts down. [The guide to profiling](timeline.md) "
            "explains the table.",
            cpp="core", flags=("--report",)),
    Setting("log_level", "HOROVOD_LOG_LEVEL",
            OneOf(("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"), "LogLevel", "LogLevel"), "WARNING",
            "logging", "the lowest level that is logged",
            cpp="public", flags=("--log-level",), key="logging.level"),
    Setting("hides_log_time", "HOROVOD_LOG_HIDE_TIME", Switch(), True,
            "logging", "show the time in the runtime's own messages",
            cpp="local", flags=("--log-with-timestamp", "--no-log-hide-timestamp"),
            negations=("--log-without-timestamp", "--log-hide-timestamp"), inverts=True,
            key="logging.with_timestamp"),
    Setting("timeline_marks_cycles", "HOROVOD_TIMELINE_MARK_CYCLES", Switch(), False,
            "logging", "mark each round of negotiation in the trace",
            "In a round of negotiation, the ranks agree on which collectives to run next.",
            cpp="core", flags=("--timeline-mark-cycles",), negations=("--no-timeline-mark-cycles",),
            key="timeline.mark_cycles"),
    Setting("mpi_library", "HVDCPP_MPI_LIBRARY", FilePath(), "",
            "MPI", "the path of the MPI library",
            "By default hvdcpp [searches for one](mpi.md)."),
    Setting("job_secret", "HVDCPP_JOB_SECRET", Text(), "",
            "MPI", "the secret that a process must know to join the job",
            "It applies where neither mpirun nor srun starts the job, as under [torchrun or "
            "Kubernetes](launchers.md). Give all ranks the same one."),
    Setting("pmi_port", "HVDCPP_PMI_PORT", Number("count", 65535), 0,
            "MPI", "the TCP port at which rank 0 waits for the other ranks",
            "It applies where neither mpirun nor srun starts the job. With 0, the port is [derived from "
            "`MASTER_PORT`](launchers.md)."),
    Setting("mpi_threads_disable", "HOROVOD_MPI_THREADS_DISABLE", Switch(), False,
            "MPI", "start MPI without `MPI_THREAD_MULTIPLE`",
            "Some MPI libraries are faster without it. Your own code, such as mpi4py, must then not call "
            "MPI while the job runs.",
            cpp="core", flags=("--mpi-threads-disable",), negations=("--no-mpi-threads-disable",),
            key="library_options.mpi_threads_disable"),
    Setting("ccl_library", "HVDCPP_CCL_LIBRARY", FilePath(), "",
            "tuning", "the path of oneCCL's `libccl.so.2`",
            "By default hvdcpp [searches for it](oneccl.md)."),
    Setting("mpi_collectives", "HVDCPP_MPI_COLLECTIVES",
            OneOf(("auto", "always", "never"), "MpiCollectives", ""), "auto",
            "MPI", "when the MPI library's own collectives are used",
            "Otherwise hvdcpp runs [its own algorithms](scaling.md) over MPI's point-to-point messages. "
            "`auto` uses the library's collectives from 8 hosts on. It must be the same on all ranks.",
            cpp="core", flags=("--mpi-collectives",)),
    Setting("mpi_message_size", "HVDCPP_MPI_MESSAGE_SIZE", Number("bytes", 4e6), 0,
            "MPI", "the size of the messages that a long transfer is cut into",
            "With 0, hvdcpp [chooses the size for the kind of network](scaling.md). A message has at least "
            "4 KiB. It must be the same on all ranks.",
            cpp="core"),
    Setting("elastic_timeout", "HOROVOD_ELASTIC_TIMEOUT", _TIMEOUT, 600,
            "elastic limits", "how long to wait for enough slots",
            "The job fails if its hosts offer fewer slots than it needs for this long.",
            flags=("--elastic-timeout",)),
)
# fmt: on

SETTINGS = {setting.name: setting for setting in _ROWS}


def _ignored(flag: str, kind: Kind, section: str, reason: str, key: str = "", variable: str = "") -> Setting:
    """Horovod mostly derives the key and the variable from the flag."""
    name = flag.replace("-", "_")
    return Setting(
        name,
        variable or f"HOROVOD_{name.upper()}",
        kind,
        None,
        "no effect",
        reason,
        flags=(f"--{flag}",),
        negations=(f"--no-{flag}",) if isinstance(kind, Switch) else (),
        key=f"{section}.{key or name.removeprefix(f'{section}_')}",
    )


_COUNT = Number("count")
_NO_TUNER = "there is no autotuner"
_TWO_LEVELS = "hosts always reduce in shared memory first"

# Horovod's settings that are accepted and have no effect here. The help of each gives the reason.
# fmt: off
IGNORED_SETTINGS = (
    _ignored("cycle-time-ms", Number("milliseconds"), "params",
             "a collective starts as soon as every rank has asked for it", variable="HOROVOD_CYCLE_TIME"),
    _ignored("hierarchical-allreduce", Switch(), "params", _TWO_LEVELS),
    _ignored("hierarchical-allgather", Switch(), "params", "the layout of the hosts decides the route"),
    _ignored("torus-allreduce", Switch(), "params", _TWO_LEVELS),
    _ignored("autotune", Switch(), "autotune", _NO_TUNER, key="enabled"),
    _ignored("autotune-log-file", FilePath(), "autotune", _NO_TUNER, variable="HOROVOD_AUTOTUNE_LOG"),
    _ignored("autotune-warmup-samples", _COUNT, "autotune", _NO_TUNER),
    _ignored("autotune-steps-per-sample", _COUNT, "autotune", _NO_TUNER),
    _ignored("autotune-bayes-opt-max-samples", _COUNT, "autotune", _NO_TUNER),
    _ignored("autotune-gaussian-process-noise", Number("fraction", 1), "autotune", _NO_TUNER),
    _ignored("gloo-timeout-seconds", _SECONDS, "library_options", "the stall check limits a wait"),
    _ignored("num-nccl-streams", _COUNT, "library_options", "NCCL has one stream"),
    _ignored("thread-affinity", _COUNT, "library_options", "no thread is pinned"),
)
# fmt: on

# The same for Horovod's variables that have no flag. A `*` stands for any ending.
IGNORED_VARIABLES = (
    "HOROVOD_ADASUM_MPI_CHUNK_SIZE",
    "HOROVOD_AUTOTUNE_*",
    "HOROVOD_BATCH_D2D_MEMCOPIES",
    "HOROVOD_CCL_CACHE",
    "HOROVOD_CONTROLLER",
    "HOROVOD_CPU_OPERATIONS",
    "HOROVOD_DISABLE_GROUP_FUSION",
    "HOROVOD_DISABLE_NVTX_RANGES",
    "HOROVOD_ENABLE_ASYNC_COMPLETION",
    "HOROVOD_ENABLE_XLA_OPS",
    "HOROVOD_GLOO_*",
)


def chosen_backend(environment: Mapping[str, str]) -> str:
    """The backend's name in lower case, which may be no valid one. Horovod's variable can choose oneCCL."""
    default = "ccl" if environment.get("HOROVOD_CPU_OPERATIONS", "").upper() == "CCL" else "auto"
    return environment.get(SETTINGS["backend"].variable, "").lower() or default


def ignored_variables(environment: Mapping[str, str]) -> list[str]:
    """The variables that are set and have no effect.

    Those of Horovod's build are left out, because container images keep them long after the build.
    """
    names = {*IGNORED_VARIABLES, *(setting.variable for setting in IGNORED_SETTINGS)}
    if chosen_backend(environment) == "ccl":
        names.remove("HOROVOD_CPU_OPERATIONS")
    prefixes = tuple(name[:-1] for name in names if name.endswith("*"))
    return sorted(
        name for name, value in environment.items() if value and (name in names or name.startswith(prefixes))
    )


def no_effect_notice(names: Sequence[str]) -> str:
    *others, last = dict.fromkeys(names)
    subject = f"{', '.join(others)} and {last} have" if others else f"{last} has"
    return f"{subject} no effect here"
