"""What a flag is. The tables of flags are in other modules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NamedTuple


class Flag(NamedTuple):
    """A row of a table. Without `parse` it is a switch: True by its `names`, False by its `negations`."""

    names: tuple[str, ...]
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] | None = None  # Raises ValueError with what it expected.
    words: int = 1  # How many arguments make the value. `parse` gets them joined by spaces.
    negations: tuple[str, ...] = ()
    field: str | None = None  # Of `Options`; "elastic.x" is the entry x of `Options.elastic`.
    repeats: bool = False  # The field is a list, which each use extends.
    variable: str | None = None  # The ranks get the value under this name, and a switch as 1 or 0.
    inverts: bool = False  # The variable says the opposite of the switch.
    key: str | None = None  # In the config file, as "section.name".

    def variables(self, value: object) -> Mapping[str, str]:
        if self.variable is None:
            return {}
        return {self.variable: str(value if self.parse else int(value != self.inverts))}


class Choice(NamedTuple):
    """A flag's value, and what the user wrote to choose it: one of its names, or its key."""

    flag: Flag
    value: Any
    spelling: str
