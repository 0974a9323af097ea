"""Scripts that test the launcher's side. They start quickly, since no rank calls `init`."""

import textwrap

from launcher.harness import wait_until

_PRELUDE = """\
import hvdcpp._elastic.state as elastic
size, restarts = int(os.environ["HOROVOD_SIZE"]), int(os.environ.get("HVDCPP_RESTARTS", 0))
host = os.environ["HOROVOD_HOSTNAME"]
os.environ["HOROVOD_SIZE"] = "1"

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def power_off():
    subprocess.run(["power-off", host], check=True)
    time.sleep(100)

def note(text):
    with open("notes", "a") as notes:
        print(text, file=notes)

def stand_by():
    while not Path(f"done.{restarts}").exists():
        time.sleep(0.02)

state = elastic.ObjectState(step=0, ballast=None)
"""

_MAIN = """
if rank == 0:
    try:
        elastic.run(train)(state)
    finally:
        Path(f"done.{restarts}").touch()
else:
    stand_by()
"""

# It notes where it starts, and commits until it is told to stop.
ENDLESS = """
def train(state):
    note(f"{size} ranks from {host}")
    while not Path("stop").exists():
        state.step += 1
        state.commit()
        time.sleep(0.02)
"""


def script(workspace, *bodies):
    """`bodies` define `train(state)` for rank 0, and may define `stand_by()` for the others."""
    return workspace.script(_PRELUDE + "".join(map(textwrap.dedent, bodies)) + _MAIN)


def notes(workspace):
    path = workspace.directory / "notes"
    return path.read_text().splitlines() if path.exists() else []


def await_notes(workspace, count):
    wait_until(lambda: len(notes(workspace)) >= count)
    return notes(workspace)


def put(path, text):
    """All at once, for a script that may be reading."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


class Watched:
    """A job whose messages can be read while it runs."""

    def __init__(self, workspace, *arguments, **options):
        self._log = workspace.directory / "log"
        self._stop = workspace.directory / "stop"
        with self._log.open("wb") as log:
            self.process = workspace.start(*arguments, stdout=log, stderr=log, **options)

    def output(self):
        return self._log.read_text(errors="replace")

    def await_output(self, fragment):
        wait_until(lambda: fragment in self.output() or self.process.poll() is not None)
        assert fragment in self.output()

    def finish(self):
        self._stop.touch()
        assert self.process.wait(30) == 0, self.output()
