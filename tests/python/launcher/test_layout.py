import re
from pathlib import Path

import hvdcpp

PACKAGE = Path(hvdcpp.__file__).parent
ORDER = ["base", "agent", "command_line", "supervision", "starters", "elastic", "call"]


def test_a_package_of_the_launcher_imports_only_those_before_it():
    upward = {
        (path.relative_to(PACKAGE).as_posix(), imported)
        for position, package in enumerate(ORDER)
        for path in (PACKAGE / "_launcher" / package).glob("*.py")
        for imported in re.findall(r"from hvdcpp\._launcher\.(\w+)", path.read_text())
        if imported not in ORDER[: position + 1]
    }
    assert upward == {("_launcher/agent/main.py", "elastic")}


def test_what_runs_in_a_rank_does_not_import_the_launcher():
    users = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if re.search(r"(from|import) hvdcpp\._launcher", path.read_text())
    }
    assert users == {"_launcher", "runner", "ray", "spark"}
