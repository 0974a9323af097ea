"""Runs a launcher inside namespaces, and says what it left behind. `support.contained` starts this.

warden.py run SECONDS OTHER_HOSTS COMMAND...    prints the outcome as JSON
warden.py inspect FOLDER                        prints this host's leftovers as JSON
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SECONDS_TO_VANISH = 2


def strangers():
    """The live processes of this PID namespace that are not its furniture."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (entry / "cmdline").read_text(errors="replace").replace("\0", " ")
            if command and int(entry.name) not in (1, os.getpid()) and not command.startswith("sshd"):
                found.append(command)
    return found


def leftovers(folder):
    deadline = time.monotonic() + _SECONDS_TO_VANISH
    while (processes := strangers()) and time.monotonic() < deadline:
        time.sleep(0.02)
    files = [path for place in ("/dev/shm", os.environ["TMPDIR"], folder) for path in Path(place).iterdir()]
    return [f"{os.uname().nodename}: {leftover}" for leftover in [*processes, *files]]


def run(seconds, other_hosts, *command):
    # A rank on the first host can send the launcher a signal, as a user or a scheduler would.
    command = ["sh", "-c", 'export LAUNCHER_PID=$$; exec "$@"', "sh", *command]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(float(seconds))
        outcome = {"exit_code": launcher.returncode, "ended_at": time.monotonic()}
        outcome["leftovers"] = leftovers(os.getcwd())
        for host in other_hosts.split():
            inspect = shlex.join(["exec", sys.executable, "-S", __file__, "inspect", os.getcwd()])
            outcome["leftovers"] += json.loads(subprocess.check_output(["ssh", "-n", host, inspect]))
        for name, file in (("stdout", out), ("stderr", err)):
            file.seek(0)
            outcome[name] = file.read().decode(errors="replace")
    return outcome


if __name__ == "__main__":
    print(json.dumps({"run": run, "inspect": leftovers}[sys.argv[1]](*sys.argv[2:])))
