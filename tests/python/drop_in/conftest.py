import subprocess
import sys

import pytest

from launcher.harness import Workspace

_TIME_LIMIT = 150


class PythonWorkspace(Workspace):
    def python(self, *arguments, prefix=(), env=None):
        """Runs Python itself, with time enough to import torch."""
        command = [*prefix, sys.executable, *arguments]
        return subprocess.run(
            command, cwd=self.directory, env=env, capture_output=True, text=True, timeout=_TIME_LIMIT
        )


@pytest.fixture
def workspace(tmp_path):
    workspace = PythonWorkspace(tmp_path.resolve())
    yield workspace
    workspace.close()
