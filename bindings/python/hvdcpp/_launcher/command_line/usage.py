"""The text of `hvdrun --help`."""

from __future__ import annotations

from hvdcpp._launcher.command_line.flag import Flag
from hvdcpp._launcher.command_line.flags import EVERYDAY_FLAGS, FURTHER_FLAGS, REFUSED_FLAGS
from hvdcpp._launcher.command_line.ignored import IGNORED_FLAGS

EXAMPLE = "hvdrun -np 4 train.py"
_HELP_COLUMN = 32


def help_text(shows_all: bool) -> str:
    lines = [
        "usage: hvdrun -np N [flags] COMMAND [ARGUMENT...]",
        "",
        "Runs N ranks of a command. A .py file runs under hvdrun's own Python.",
        "",
        f"  {EXAMPLE}",
        "  hvdrun -np 4 -H a:2,b:2 python train.py --epochs 3",
    ]
    groups = dict(EVERYDAY_FLAGS)
    if shows_all:
        groups |= FURTHER_FLAGS
        groups["legacy flags of horovodrun, accepted with no effect"] = IGNORED_FLAGS
        groups["refused"] = tuple(Flag((name,), reason) for name, reason in REFUSED_FLAGS.items())
    for title, flags in groups.items():
        lines += ["", f"{title}:", *map(_entry, flags)]
    return "\n".join(lines)


def _entry(flag: Flag) -> str:
    form = f"  {', '.join((*flag.names, *flag.negations))} {flag.metavar or ''}".rstrip()
    if len(form) + 2 > _HELP_COLUMN:
        return f"{form}\n{' ' * _HELP_COLUMN}{flag.help}"
    return form.ljust(_HELP_COLUMN) + flag.help
