"""The table of hvdrun's flags."""

from __future__ import annotations

from hvdcpp._launcher.command_line import values
from hvdcpp._launcher.command_line.elastic_flags import EVERYDAY_ELASTIC_FLAGS, FURTHER_ELASTIC_FLAGS
from hvdcpp._launcher.command_line.flag import Flag
from hvdcpp._launcher.command_line.hosts import parse_host_list, read_hostfile
from hvdcpp._launcher.command_line.ignored import IGNORED_FLAGS

# fmt: off
MPI = Flag(("--mpi",), "the same as --backend mpi", field="wants_mpi")

EVERYDAY_FLAGS: dict[str, tuple[Flag, ...]] = {
    "job": (
        Flag(("-np", "-n", "--num-proc"), "number of ranks (with hosts: one for each slot)",
             "N", values.whole_number(1, 1 << 20), field="size"),
        Flag(("-x",), "give every rank this variable; repeats",
             "NAME[=VALUE]", values.parse_export, field="exports", repeats=True),
        Flag(("--as-horovod",), "make `import horovod.torch` give hvdcpp", field="as_horovod"),
        Flag(("--backend",), "auto (MPI only between hosts), shm or mpi",
             "NAME", values.parse_backend, variable="HVDCPP_BACKEND"),
    ),
    "hosts": (
        Flag(("-H", "--hosts"), "hosts and their slots, filled in order",
             "HOST:N,...", parse_host_list, field="hosts"),
        Flag(("-hostfile", "--hostfile"), "the same from a file, with lines such as 'a slots=2'",
             "FILE", read_hostfile, field="hostfile_hosts"),
        Flag(("-p", "--ssh-port"), "ssh port of the hosts",
             "PORT", values.whole_number(1, 65535), field="ssh_port"),
        Flag(("-i", "--ssh-identity-file"), "ssh key for the hosts",
             "FILE", values.parse_existing_file, field="ssh_identity_file"),
        Flag(("--network-interface", "--network-interfaces"), "interfaces for traffic between hosts",
             "NAME,...", values.parse_interfaces, field="interfaces", repeats=True),
    ),
    "elastic training": EVERYDAY_ELASTIC_FLAGS,
    "watching": (
        Flag(("--output-filename",), "also keep each rank's output in DIR/rank.N/",
             "DIR", values.parse_path, field="log_directory"),
        Flag(("--timeline-filename",), "write a trace that Perfetto opens",
             "FILE", values.parse_path, variable="HOROVOD_TIMELINE", key="timeline.filename"),
        Flag(("--report",), "end with a table of the time spent in communication", variable="HVDCPP_REPORT"),
        Flag(("--verbose",), "say what is started where", field="verbose"),
    ),
    "information": (
        Flag(("-cb", "--check-build"), "show which backends and libraries are found", field="check_build"),
        Flag(("-v", "--version"), "show the version", field="show_version"),
        Flag(("-h", "--help"), "show the everyday flags", field="show_help"),
        Flag(("--help-all",), "also show limits, tuning and legacy flags", field="show_all_help"),
    ),
}

FURTHER_FLAGS: dict[str, tuple[Flag, ...]] = {
    "time limits": (
        Flag(("--start-timeout",), "how long ranks may take to start and meet (30)",
             "SECONDS", values.parse_timeout, variable="HOROVOD_START_TIMEOUT"),
        Flag(("--grace-period",), "how long ranks get to end after SIGTERM (10)",
             "SECONDS", values.parse_seconds, field="grace_seconds"),
        Flag(("--stall-check",), "watch for ranks that keep the others waiting (on)",
             negations=("--no-stall-check",), variable="HOROVOD_STALL_CHECK_DISABLE", inverts=True,
             key="stall_check.enabled"),
        Flag(("--stall-check-warning-time-seconds",), "warn of a stall after this long (60)",
             "SECONDS", values.parse_seconds, variable="HOROVOD_STALL_CHECK_TIME_SECONDS",
             key="stall_check.warning_time_seconds"),
        Flag(("--stall-check-shutdown-time-seconds",), "fail after a stall this long; 0 is never (1800)",
             "SECONDS", values.parse_seconds, variable="HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
             key="stall_check.shutdown_time_seconds"),
    ),
    "elastic limits": FURTHER_ELASTIC_FLAGS,
    "tuning": (
        Flag(("--config-file",), "read settings from horovodrun's YAML file; flags beat it",
             "FILE", values.parse_path, field="config_file"),
        Flag(("--fusion-threshold-mb",), "largest fused request; 0 is off (128)",
             "MIB", values.parse_mebibytes, variable="HOROVOD_FUSION_THRESHOLD",
             key="params.fusion_threshold_mb"),
        Flag(("--cache-capacity",), "requests that negotiation remembers; 0 is off (1024)",
             "N", values.whole_number(0), variable="HOROVOD_CACHE_CAPACITY", key="params.cache_capacity"),
    ),
    "MPI": (
        MPI,
        Flag(("--mpi-args",), "more arguments for mpirun, as one string",
             "ARGS", values.parse_words, field="mpi_arguments", repeats=True),
        Flag(("--binding-args",), "mpirun's arguments for binding ranks to cores, as one string",
             "ARGS", values.parse_words, field="mpi_arguments", repeats=True),
        Flag(("--tcp",), "keep MPI and NCCL off InfiniBand and its like", field="wants_tcp"),
    ),
    "logging": (
        Flag(("-prefix-timestamp", "--prefix-output-with-timestamp"), "start each line with the time",
             field="shows_time"),
        Flag(("--log-level",), f"{', '.join(values.LOG_LEVELS)} (WARNING)",
             "LEVEL", values.parse_log_level, variable="HOROVOD_LOG_LEVEL", key="logging.level"),
        Flag(("--log-with-timestamp", "--no-log-hide-timestamp"), "the time in the runtime's own messages",
             negations=("--log-without-timestamp", "--log-hide-timestamp"),
             variable="HOROVOD_LOG_HIDE_TIME", inverts=True, key="logging.with_timestamp"),
        Flag(("--timeline-mark-cycles",), "mark each round of negotiation in the trace (off)",
             negations=("--no-timeline-mark-cycles",), variable="HOROVOD_TIMELINE_MARK_CYCLES",
             key="timeline.mark_cycles"),
    ),
}
# fmt: on

REFUSED_FLAGS = {
    "--jsrun": "hvdrun cannot drive jsrun; run `jsrun python train.py` itself, or list the hosts with -H",
}

ALL_FLAGS = (
    *(flag for group in (*EVERYDAY_FLAGS.values(), *FURTHER_FLAGS.values()) for flag in group),
    *IGNORED_FLAGS,
)
