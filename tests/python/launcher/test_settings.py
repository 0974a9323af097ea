"""The table of settings, and all that must agree with it."""

import ast
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hvdcpp import _core
from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.command_line.flags import ALL_FLAGS
from hvdcpp._launcher.command_line.options import Options, parse_options
from hvdcpp._settings import SETTINGS, Number, OneOf
from launcher.harness import PATIENCE

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = "bindings/python/hvdcpp"
WRITTEN = [
    "core/options.h",
    "core/options.cpp",
    "core/api/include/hvdcpp/options.h",
    "core/api/include/hvdcpp/detail/session.h",
    "core/api/settings.cpp",
    "docs/options.md",
]
BY_VARIABLE = {setting.variable: setting for setting in SETTINGS.values()}
SPELLINGS = [
    ast.literal_eval(f"({row})")
    for row in re.findall(
        r"^\{(.*)\},$", (ROOT / "tests/core/setting_spellings.inc").read_text(), re.MULTILINE
    )
]


@pytest.fixture(autouse=True)
def _no_setting_is_set(monkeypatch):
    for variable in BY_VARIABLE:
        monkeypatch.delenv(variable, raising=False)


def launcher_value(setting):
    """As setting_spellings.inc writes it."""
    try:
        value = parse_options(["-np", "1", "true"]).value(setting.name)
    except UsageError:
        return -1
    return setting.kind.names.index(value) if isinstance(setting.kind, OneOf) else value


def runtime_refusal():
    try:
        _core.mpi_enabled()  # It reads all variables, and starts nothing.
    except ValueError as error:
        return str(error)
    return None


def run_tool(root, *flags):
    command = [sys.executable, root / "tools/settings.py", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_the_cpp_and_the_docs_are_as_the_table_says():
    done = run_tool(ROOT, "--check")
    assert done.returncode == 0, done.stderr


def test_one_new_row_reaches_every_place(tmp_path):
    shutil.copytree(ROOT / PACKAGE, tmp_path / PACKAGE, ignore=shutil.ignore_patterns("*.so*", "__pycache__"))
    for name in [*WRITTEN, "tools/settings.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    table = tmp_path / PACKAGE / "_settings.py"
    row = """Setting("nap", "HVDCPP_NAP", _SECONDS, 2.5, "tuning", "how long to nap", cpp="public",
                     flags=("--nap",), key="params.nap"),"""
    table.write_text(table.read_text().replace("_ROWS = (", f"_ROWS = ({row}"))

    check = run_tool(tmp_path, "--check")
    assert check.returncode == 1
    assert all(name in check.stderr for name in WRITTEN)
    assert run_tool(tmp_path).returncode == 0
    expected = [
        "Duration nap = std::chrono::milliseconds(2'500);",
        'read_variable("HVDCPP_NAP", options.nap, 1e9);',
        "std::optional<Seconds> nap{};",
        'add("nap", options_.nap);',
        'if (name == "nap") return seconds(options.nap, 1e9);',
        "### `--nap SECONDS`\n\nHow long to nap.\n\n- Default: 2.5\n"
        "- Variable: `HVDCPP_NAP`, up to 1e9 seconds\n- Config key: `params.nap`\n",
    ]
    for name, line in zip(WRITTEN, expected):
        assert line in (tmp_path / name).read_text()


def test_the_released_fields_of_the_cpp_options_keep_their_order():
    released = """backend fusion_threshold cache_capacity reduce_threads nccl_library start_timeout
        stall_warning stall_shutdown check_deadlock replica_check timeline log_level"""
    public = [setting.name for setting in SETTINGS.values() if setting.cpp == "public"]
    assert public[:12] == released.split()


def test_every_variable_in_the_sources_is_a_setting_or_one_that_hvdrun_sets():
    named = set()
    for folder in ("core", "ops", "bindings"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".cpp", ".h") and path.name != "_settings.py":
                text = path.read_text()
                named.update(re.findall(r'"((?:HOROVOD|HVDCPP)_[A-Z0-9_]+)"', text))
                named.update(row.variable for name, row in SETTINGS.items() if f'.value("{name}")' in text)
                named.update(row.variable for name, row in SETTINGS.items() if f'SETTINGS["{name}"]' in text)
    set_by_hvdrun = (ROOT / "docs/options.md").read_text().partition("## Variables that hvdrun sets")[2]
    assert named - set(re.findall(r"\w+", set_by_hvdrun)) == {*BY_VARIABLE, "HOROVOD_CPU_OPERATIONS"}


def test_no_two_flags_share_a_name_or_a_key_and_each_has_a_target():
    words = [word for flag in ALL_FLAGS for word in (*flag.names, *flag.negations)]
    words += [flag.setting.key for flag in ALL_FLAGS if flag.setting and flag.setting.key]
    assert len(words) == len(set(words))
    assert {flag.field for flag in ALL_FLAGS if flag.field and "." not in flag.field} <= set(Options._fields)


@pytest.mark.parametrize("variable", dict.fromkeys(row[0] for row in SPELLINGS))
def test_variables_are_read_as_the_runtime_reads_them(variable, monkeypatch):
    for text, value in (row[1:] for row in SPELLINGS if row[0] == variable):
        monkeypatch.setenv(variable, text)
        assert launcher_value(BY_VARIABLE[variable]) == value, text


@pytest.mark.parametrize("name", [setting.name for setting in SETTINGS.values() if setting.cpp])
def test_the_launcher_and_the_runtime_refuse_the_same_texts(name, monkeypatch):
    setting = SETTINGS[name]
    texts = [text for _, text, _ in SPELLINGS] + ["\N{ARABIC-INDIC DIGIT FIVE}", "\N{NO-BREAK SPACE}5"]
    if isinstance(setting.kind, OneOf):
        texts += [word.title() for word in setting.kind.names]
    if isinstance(setting.kind, Number):
        texts += [f"{setting.kind.highest + step:.0f}" for step in (0, 1)]
        choices = random.Random(0).choices
        texts += ["".join(choices("00115.eExXpf+- \n", k=length % 5 + 1)) for length in range(500)]
    for text in texts:
        monkeypatch.setenv(setting.variable, text)
        assert (launcher_value(setting) == -1) == (runtime_refusal() is not None), text


@pytest.mark.parametrize("name", [row.name for row in SETTINGS.values() if isinstance(row.kind, OneOf)])
def test_the_runtime_has_the_same_choices_in_the_same_order(name, monkeypatch):
    *others, last = SETTINGS[name].kind.names
    monkeypatch.setenv(SETTINGS[name].variable, "?")
    assert f"{', '.join(others)} or {last}, or unset".lower() in runtime_refusal()


@pytest.mark.parametrize(("text", "is_on"), [("off", False), ("YES", True)])
def test_hvdrun_prints_the_report_only_if_the_ranks_make_it(workspace, text, is_on):
    script = workspace.script("from hvdcpp import _core; _core.init(); _core.barrier()")
    done = workspace.run("-np", "2", script, env={**os.environ, "HVDCPP_REPORT": text})
    assert done.returncode == 0
    assert done.stderr.splitlines()[:1] == (["hvdrun: report"] if is_on else [])


def test_a_flag_takes_the_numbers_that_its_variable_takes_but_a_timeout_of_zero():
    assert parse_options(["-np", "1", "--start-timeout", "1e3", "true"]).value("start_timeout") == 1000
    with pytest.raises(UsageError, match="--start-timeout: expected more than 0 seconds"):
        parse_options(["-np", "1", "--start-timeout", "0", "true"])
