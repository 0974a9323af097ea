import pytest

from launcher.harness import Workspace


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path.resolve())
    yield workspace
    workspace.close()
