"""What must hold for any hostfile. As a program it runs under atheris; see tests/fuzz/README.md."""

import inspect
import random
import re
import sys

from hvdcpp._launcher.base import hosts

_PARTS = [
    *["a", "B", "node-1.example", "10.0.0.1", "-oProxyCommand=x", "me@a", "[::1]", "$(x)", "é", "\u212a"],
    *[" slots=", " SLOTS = ", " max_slots=", " max-slots=", ":", ": ", ",", "#", " # ", "="],
    *["0", "1", "4", "007", "65536", "65537", "9" * 10, "-1", "\u0663"],
    *[" ", "\t", "\n", "\n", "\r", "\r\n", "\0", "\x0c", "\x1c", "\x85", "\xa0", "\u2028", "\ufeff"],
]


def babble(seed: int) -> bytes:
    """A good hostfile with a few pieces put in at random."""
    dice = random.Random(seed)
    parts = ["a", " slots=", "4", "\n", "B", ":", "1", "\n", "a"]
    for _ in range(dice.randint(1, 3)):
        start = dice.randint(0, len(parts))
        parts[start : start + dice.randint(0, 1)] = [dice.choice(_PARTS)]
    content = "".join(parts).encode(dice.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), errors="replace")
    return content[: dice.choice([None, None, None, -1])]


def check(content: bytes) -> bool:
    """Whether the file is accepted."""
    try:
        found = hosts.parse_hostfile(content)
    except ValueError as error:
        refusal = str(error)
    else:
        names = [name.lower() for name, _ in found]
        assert len(set(names)) == len(names) > 0
        for name, slots in found:
            assert re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name), "ssh or a shell could misread it"
            assert slots > 0
        listed = ",".join(f"{name}:1" for name, _ in found)
        assert hosts.parse_host_list(listed) == [(name, 1) for name, _ in found]
        assert sum(slots for _, slots in hosts.fill(found, size=1)) == 1
        return True
    assert re.match(r"line \d+: |it names no host", refusal), refusal
    assert refusal.isprintable(), "the refusal must be one line that does no harm to a terminal"
    assert len(refusal) < 1000
    return False


if __name__ == "__main__":
    import atheris

    def mutate(data, capacity, seed):
        return babble(seed)[:capacity] if seed % 8 == 0 else atheris.Mutate(data, capacity)

    atheris.enabled_hooks.add("RegEx")
    for function in filter(inspect.isfunction, vars(hosts).values()):
        atheris.instrument_func(function)
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()
