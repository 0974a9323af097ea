import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdcpp._launcher.base.hosts import Host, fill, parse_host_list, parse_hostfile
from hvdcpp._launcher.supervision.spec import assign_slots

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

FORMS = ["{} slots={}", "{}:{}", "\t{}  slots = {} ", "{} {}", "{} slots={} max_slots=99", "{}: {} # größe"]


@seeded
@given(
    slots=st.dictionaries(
        st.from_regex(r"[a-z0-9][a-z0-9.-]{0,8}", fullmatch=True), st.integers(1, 64), min_size=1
    ),
    form=st.sampled_from(FORMS),
    separator=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n  # a slots=9\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_every_spelling_of_a_hostfile_gives_the_same_hosts(slots, form, separator, encoding):
    text = separator.join(form.format(*host) for host in slots.items())
    assert parse_hostfile(text.encode(encoding)) == list(slots.items())


@seeded
@given(st.binary() | st.text("ab-:=#@;$ \n01").map(str.encode))
def test_any_content_gives_harmless_names_or_a_refusal(content):
    try:
        hosts = parse_hostfile(content)
    except ValueError:
        return
    for name, slots in hosts:
        assert not name.startswith("-")
        assert not set(name) & set(" ;$@=:#,")
        assert slots > 0


@pytest.mark.parametrize("line", ["b slots=two", "b slots=0", "b:-1", "b:2:3", "-b", "b;c", "me@b", "b,c"])
def test_a_bad_line_is_quoted_with_its_number(line):
    with pytest.raises(ValueError, match=f"line 3: .*'{line}'"):
        parse_hostfile(f"a\r\n\r\n{line}".encode())


def test_a_bare_name_is_one_slot_and_repeats_add_up():
    assert parse_host_list("a, b:2,A,a:2,") == [("a", 4), ("b", 2)]


def test_ranks_fill_hosts_in_order():
    slots = assign_slots(fill([Host("a", 1), Host("b", 4), Host("c", 4)], size=3))
    assert [(slot.host, slot.rank, slot.local_rank, slot.local_size) for slot in slots] == [
        ("a", 0, 0, 1),
        ("b", 1, 0, 2),
        ("b", 2, 1, 2),
    ]
    assert [(slot.cross_rank, slot.cross_size) for slot in slots] == [(0, 2), (1, 2), (0, 1)]
