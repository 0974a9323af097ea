"""The state directory, with no process."""

import os
import stat

import pytest

from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.elastic.state_directory import StateDirectory

VERSION_BYTES = range(8, 12)


@pytest.fixture
def directory(tmp_path):
    directory = StateDirectory(str(tmp_path / "state"))
    for body in (b"first", b"second", b"third"):
        directory.write(body)
    yield directory
    directory.close()


def commit_file(directory, number):
    return directory.path / f"commit-{number:012}.hvd"


def test_the_two_newest_commits_are_kept_for_their_user_alone(directory):
    assert directory.load(pytest.fail) == (b"third", str(commit_file(directory, 3)))
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in (directory.path, *directory.path.iterdir())
    }
    assert modes == {"state": 0o700, "lock": 0o600, **{commit_file(directory, n).name: 0o600 for n in (2, 3)}}


def test_every_flipped_bit_and_every_wrong_length_is_named_and_passed_over(directory):
    newest = commit_file(directory, 3)
    whole = newest.read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in range(8)
        if at not in VERSION_BYTES
    ]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\0"]:
        newest.write_bytes(damaged)
        reports = []
        assert directory.load(reports.append).body == b"second"
        assert [report.startswith(f"{newest} is damaged") for report in reports] == [True]
        assert newest.with_suffix(".damaged").read_bytes() == damaged


def test_a_damaged_commit_does_not_push_out_the_good_one_before_it(directory):
    commit_file(directory, 3).write_bytes(b"")
    directory.load(lambda _: None)
    directory.write(b"fourth")
    commit_file(directory, 3).write_bytes(b"")
    assert directory.load(lambda _: None).body == b"second"


def test_with_no_whole_commit_a_job_never_starts_over_by_itself(directory):
    for number in (2, 3):
        commit_file(directory, number).write_bytes(b"rubbish")
    for _ in range(2):
        with pytest.raises(
            LaunchError, match=r"no whole commit is left: .*03\.hvd is damaged.*02\.hvd is damaged"
        ):
            directory.load(pytest.fail)


def test_a_newer_version_is_refused_and_left_alone(directory):
    newest = commit_file(directory, 3)
    newest.write_bytes(newest.read_bytes()[:8] + (3).to_bytes(4, "little"))
    with pytest.raises(LaunchError, match=r"03\.hvd has format version 3, newer .* upgrade hvdcpp"):
        directory.load(pytest.fail)
    assert newest.exists()


@pytest.mark.slow  # It is quick, but needs root.
def test_another_users_commit_is_not_unpickled(directory):
    os.chown(commit_file(directory, 3), 12345, -1)
    with pytest.raises(LaunchError, match="belongs to another user"):
        directory.load(pytest.fail)


def test_a_directory_is_for_one_job_at_a_time(tmp_path):
    first = StateDirectory(str(tmp_path))
    with pytest.raises(LaunchError, match="in use by another job"):
        StateDirectory(str(tmp_path))
    first.close()
    StateDirectory(str(tmp_path)).close()


def test_a_file_is_no_state_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LaunchError, match="file as --state-dir: it is not a directory"):
        StateDirectory(str(tmp_path / "file"))
