"""Which of hvdrun's variables the ranks on other hosts get: all but those that are one host's own."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

# Each stands for a whole name, as a regular expression.
_OWN_TO_A_HOST = (
    # The login, and its shell.
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|_|BASH_FUNC_.*",
    # The sockets and the files of a session.
    r"SSH_.*|DISPLAY|XAUTHORITY|DBUS_SESSION_BUS_ADDRESS|XDG_RUNTIME_DIR|XDG_SESSION_.*|KRB5CCNAME",
    r"TMPDIR|TMP|TEMP|TMUX|TMUX_PANE|STY",
    # Its devices, and what tells it from other hosts.
    r"(CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|NCCL_HOSTID",
    # What Slurm says of one node or one task.
    r"SLURMD_.*|SLURM_(NODEID|PROCID|LOCALID|GTIDS|TASK_PID|TOPOLOGY_.*|CPU_BIND.*|.*_ON_NODE|(JOB|STEP)_GPUS)",
)
# mpirun sets some of these for each rank, and passes the user's on itself.
_MPIRUNS_OWN = r"(OMPI|PRTE|PMI|PMIX|HYDRA|I_MPI)_.*|MPI_LOCAL(RANKID|NRANKS)"
_NOT_FORWARDED = re.compile("|".join([*_OWN_TO_A_HOST, _MPIRUNS_OWN]))


def forwarded_variables(environment: Mapping[str, str], mpi_arguments: Sequence[str]) -> dict[str, str]:
    """A variable that `mpi_arguments` names, as in `-x NAME=value`, is left to mpirun."""
    named = {word.partition("=")[0] for word in mpi_arguments}
    return {
        name: value
        for name, value in environment.items()
        if name not in named and not _NOT_FORWARDED.fullmatch(name)
    }
