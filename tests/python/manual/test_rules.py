"""A broken example must not pass."""

import pytest

from manual import pages, running

EXEMPT = "<!-- not run: needs a GPU -->\n"


def block(language, *lines):
    return "\n".join([f"```{language}", *lines, "```\n"])


SCRIPT = block("python", "# a.py", "x = 1")
LAUNCH = block("sh", "python a.py")


def test_blocks_become_files_and_commands():
    job = ("#!/bin/sh", "# job.sh", "python a.py")
    page = SCRIPT + block("sh", "./job.sh") + EXEMPT + block("python", "x = 2") + block("sh", *job)
    assert pages.examples_of(page + block("python", "x = 3") + block("text", "(")) == pages.Examples(
        {"a.py": "# a.py\nx = 1\n\nx = 3\n", "job.sh": "\n".join(job) + "\n"}, "./job.sh\n"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCRIPT, "no command runs a.py"),
        (SCRIPT + EXEMPT + LAUNCH, "no command runs a.py"),
        (SCRIPT + block("sh", "python data.py  # not a.py"), "no command runs a.py"),
        (SCRIPT + block("sh", "# job.sh", "python a.py"), "no command runs a.py"),
        (SCRIPT + SCRIPT + LAUNCH, "line 5: .* already saved"),
        (block("python", "x = 1"), "no Python file"),
        (EXEMPT + block("python", "x ="), "line 2: invalid"),
        (EXEMPT + block("sh", "if true"), "invalid"),
        (block("yaml", "a: ["), "invalid"),
        (block("bash", "false"), "mark it as"),
    ],
    ids=range(10),
)
def test_a_mistake_is_refused(text, message):
    with pytest.raises(pages.PageError, match=message):
        pages.examples_of(text)


@pytest.mark.root
def test_a_failure_before_the_last_command_counts(tmp_path):
    text = SCRIPT + LAUNCH + block("python", "raise SystemExit(x + 6)") + block("sh", "true")
    with pytest.raises(pytest.fail.Exception, match="exit code 7"):
        running.run(pages.examples_of(text), tmp_path)


@pytest.mark.root
def test_a_command_that_hangs_is_ended(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="still ran"):
        running.run(pages.examples_of(block("sh", "sleep 600")), tmp_path, time_limit=1)
