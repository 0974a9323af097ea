import pytest

from hvdcpp._launcher.base.hosts import parse_hostfile
from launcher.hostfile_fuzzer import babble, check


def test_any_hostfile_gives_harmless_hosts_or_a_one_line_refusal():
    accepted = sum(check(babble(seed)) for seed in range(10_000))
    assert 1000 < accepted < 9000


@pytest.mark.parametrize("filler", [" ", ":", "1", " slots", "a"])
@pytest.mark.timeout(60)
def test_a_huge_line_does_not_make_the_pattern_backtrack_for_hours(filler):
    with pytest.raises(ValueError, match="line 1"):
        parse_hostfile(f"a{filler * 1_000_000}!".encode())
