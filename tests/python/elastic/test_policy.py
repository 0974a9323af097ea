"""The launcher's decisions, with no process and no clock."""

import math

import pytest

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.base.hosts import parse_host_list as hosts
from hvdcpp._launcher.command_line.options import parse_options
from hvdcpp._launcher.elastic.discovery import parse_hosts
from hvdcpp._launcher.elastic.policy import HostPool, Restarts
from hvdcpp._launcher.elastic.settings import settings_from
from hvdcpp._launcher.supervision.verdict import Verdict


def pool_of(listing, max_size=None, cooldown_range=None, jitter=0.0):
    pool = HostPool(max_size, cooldown_range, lambda: jitter)
    pool.offer(hosts(listing))
    return pool


def test_older_hosts_keep_the_lower_ranks():
    pool = pool_of("b:2,c:2")
    pool.offer(hosts("a:1,c:3,b:2"))
    assert pool.choose(1, now=0) == hosts("b:2,c:3,a:1")
    pool.offer(hosts("a:1,c:3"))
    assert pool.choose(1, now=0) == hosts("c:3,a:1")


def test_the_most_ranks_cut_off_the_newest_slots():
    assert pool_of("a:2,b:2,c:2", max_size=3).choose(1, now=0) == hosts("a:2,b:1")


def test_a_failed_host_is_out_for_good_and_a_spare_takes_its_place():
    pool = pool_of("a:2,b:2,c:2", max_size=4)
    assert pool.blacklist("a", now=0) == math.inf
    assert pool.choose(2, now=1e9) == hosts("b:2,c:2")


def test_the_cooldown_doubles_up_to_its_cap():
    pool = pool_of("a,b", cooldown_range=(10, 100), jitter=0.5)
    assert [pool.blacklist("a", now=0) for _ in range(4)] == [25, 45, 85, 100]
    assert pool.choose(1, now=99) == hosts("b")
    assert pool.choose(1, now=100) == hosts("b,a")


def test_the_blacklist_never_takes_a_job_below_its_minimum():
    pool = pool_of("a:2,b:2,c:2")
    for host in "bac":
        pool.blacklist(host, now=0)
    assert pool.choose(1, now=0) == hosts("b:2")
    assert pool.choose(3, now=0) == hosts("b:2,a:2")


def test_a_host_that_was_needed_stays_when_another_comes():
    pool = pool_of("a:2")
    pool.blacklist("a", now=0)
    pool.mark_in_use(pool.choose(2, now=0))
    pool.offer(hosts("b:2,a:2"))
    assert pool.choose(2, now=0) == hosts("a:2,b:2")


def test_a_host_that_is_down_is_the_last_resort_and_only_after_a_pause():
    pool = pool_of("a,b")
    pool.mark_down("a", now=0)
    pool.blacklist("b", now=1)
    assert pool.choose(2, now=1) == hosts("b")
    assert pool.choose(1, now=10) == hosts("b")
    assert pool.choose(2, now=10) == hosts("b,a")


def test_only_failures_since_the_last_commit_count_against_a_job():
    restarts = Restarts(limit=None)
    for code in range(1, 30):
        assert restarts.request(Verdict(code), has_committed=code % 5 == 0) is None
    refusal = restarts.request(Verdict(30), has_committed=False)
    assert refusal.verdict == Verdict(25)


def test_the_reset_limit_counts_failures_and_changes_of_hosts():
    restarts = Restarts(limit=2)
    assert restarts.request(Verdict(3), has_committed=True) is None
    assert restarts.request(None, has_committed=True) is None
    assert restarts.request(None, has_committed=True).verdict.exit_code == 1


def test_a_discovery_script_may_leave_out_slots_and_repeat_itself():
    output = b"\xef\xbb\xbfa\r\n\n# spot\nb:3\nA\nc slots=1 # last\n"
    assert parse_hosts(output, default_slots=4) == hosts("a:4,b:3,c:1")
    assert parse_hosts(b"a,b:1 , c,a,\nd", default_slots=4) == hosts("a:4,b:1,c:4,d:4")


@pytest.mark.parametrize(
    "output", [b"a:0", b"a:two", b"<html>", b"0", b"-oProxyCommand=x", b"\xff\x00", b"a\nno such zone"]
)
def test_rubbish_is_no_list_of_hosts(output):
    with pytest.raises(ValueError, match=r"expected HOST|host name|slots"):
        parse_hosts(output, default_slots=1)


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ("-np 2 --min-np 3", "--min-np 3 is more than -np 2"),
        ("-np 3 --min-np 1 --max-np 2", "--max-np 2 is less than -np 3"),
        ("--min-np 3 -H localhost:2", "too few slots"),
        ("-H localhost --host-discovery-script true", "not both"),
        ("--state-dir x", "number of ranks"),
        ("--min-np 0", "1 to"),
        ("--min-np 1 --reset-limit -1", "0 or more"),
        ("--min-np 1 --elastic-timeout 0", "more than 0"),
        ("--min-np 1 -x HOROVOD_ELASTIC_TIMEOUT=soon", "HOROVOD_ELASTIC_TIMEOUT: expected"),
        ("--min-np 1 --blacklist-cooldown-range 5 4", "MIN <= MAX"),
        ("--min-np 1 --blacklist-cooldown-range 1 3601", "<= 3600"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, fragment):
    with pytest.raises(UsageError, match=fragment):
        settings_from(parse_options([*flags.split(), "true"]))


def test_a_limit_alone_makes_no_job_elastic_and_says_so():
    settings = settings_from(parse_options(["-np", "2", "--reset-limit", "3", "true"]))
    assert not settings.is_elastic
    assert settings.notices == ["--reset-limit has no effect without --min-np or --host-discovery-script"]
