"""Writes the C++ and the docs that follow from the table of settings, or with --check compares them.

The table is in bindings/python/hvdcpp/_settings.py. What is written is committed, so that the C++ build needs
no Python. In each file only the lines between a pair of markers are replaced.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "bindings" / "python"))  # The table of this checkout, not of an installed copy.

from hvdcpp._launcher.command_line.flags import FLAGS_BY_GROUP, REFUSED_FLAGS, Flag  # noqa: E402
from hvdcpp._settings import IGNORED_VARIABLES, SETTINGS, Number, OneOf, Setting, Switch, Text  # noqa: E402

BEGIN, END = "Start of what tools/settings.py writes.", "End of what tools/settings.py writes."
COLUMNS = 110
PAGE_COLUMNS = 120
TITLES = {"torchrun": "Flags of torchrun", "no effect": "Horovod's options that have no effect"}
INTRODUCTIONS = {
    "elastic limits": "These flags apply to [elastic jobs](elastic.md).",
    "torchrun": "These flags need `--as-torchrun`. They may be written with underscores, or abbreviated.",
    "no effect": "hvdrun accepts these options, so that the command lines and config files of horovodrun "
    "keep working. It prints one line that names those that you gave. "
    "They are listed under the reason why they change nothing here.",
}
NO_EFFECT_VARIABLES = "These variables tune Gloo or Horovod's internals, and have no effect either"
EXCEPTION = "The one exception is `HOROVOD_CPU_OPERATIONS=CCL`, which chooses [oneCCL](oneccl.md)."
REFUSED = "These flags of horovodrun, mpirun and torchrun cannot be followed, so hvdrun stops with an error."


def rows(*uses: str) -> list[Setting]:
    return [setting for setting in SETTINGS.values() if setting.cpp in uses]


def sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."


def is_duration(setting: Setting) -> bool:
    return isinstance(setting.kind, Number) and setting.kind.unit == "seconds"


def highest(kind: Number) -> str:
    return f"{kind.highest:g}".replace("e+0", "e").replace("e+", "e")


def enumerator(kind: OneOf, name: str) -> str:
    return f"{kind.core_enum}::k{name.capitalize()}"


def cpp_type(setting: Setting, is_public: bool) -> str:
    kind = setting.kind
    if isinstance(kind, OneOf):
        return kind.api_enum if is_public else kind.core_enum
    if is_duration(setting):
        return "Seconds" if is_public else "Duration"
    if isinstance(kind, Number):
        return kind.cpp_type
    return "bool" if isinstance(kind, Switch) else "std::string"


def cpp_default(setting: Setting) -> str:
    if isinstance(setting.kind, OneOf):
        return enumerator(setting.kind, setting.default)
    if isinstance(setting.kind, Text):
        return f'"{setting.default}"' if setting.default else ""
    if is_duration(setting):
        return f"std::chrono::milliseconds({round(setting.default * 1000):_})".replace("_", "'")
    return str(setting.default).lower()


def cpp_comment(setting: Setting) -> list[str]:
    is_bytes = isinstance(setting.kind, Number) and setting.kind.unit == "bytes"
    details = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", setting.details)
    text = f"{setting.variable}{', in bytes' if is_bytes else ''}: {setting.help}. {details}"
    return [f"/// {line}" for line in textwrap.wrap(text, COLUMNS - len("  /// "), break_on_hyphens=False)]


def core_fields() -> Iterator[str]:
    for setting in rows("public", "core"):
        default = cpp_default(setting)
        yield from cpp_comment(setting)
        yield f"{cpp_type(setting, is_public=False)} {setting.name}{f' = {default}' if default else ''};"


def core_reads() -> Iterator[str]:
    for setting in rows("public", "core", "local"):
        kind, target = setting.kind, f"options.{setting.name}"
        if setting.cpp == "local":
            default, target = cpp_default(setting), setting.name
            yield f"{cpp_type(setting, is_public=False)} {target}{f' = {default}' if default else ''};"
        limit = f", {highest(kind)}" if isinstance(kind, Number) else ""
        if isinstance(kind, OneOf):
            limit = f", {enumerator(kind, kind.names[-1])}"
        yield f'read_variable("{setting.variable}", {target}{limit});'


def public_fields() -> Iterator[str]:
    for setting in rows("public"):
        yield from cpp_comment(setting)
        yield f"std::optional<{cpp_type(setting, is_public=True)}> {setting.name}{{}};"


def public_sends() -> Iterator[str]:
    for setting in rows("public"):
        yield f'add("{setting.name}", options_.{setting.name});'


def public_receives() -> Iterator[str]:
    for setting in rows("public"):
        kind, field = setting.kind, f"options.{setting.name}"
        if isinstance(kind, Number):
            call = f"{'seconds' if is_duration(setting) else 'count'}({field}, {highest(kind)})"
        elif isinstance(kind, Text):
            call = f"text({field})"
        else:
            call = f"count({field}, {len(kind.names) - 1 if isinstance(kind, OneOf) else 1})"
        yield f'if (name == "{setting.name}") return {call};'


def code(words: Iterable[str | None]) -> str:
    return ", ".join(f"`{word}`" for word in words if word)


def paragraph(text: str, bullet: str = "") -> list[str]:
    indent = " " * len(bullet)
    return textwrap.wrap(bullet + text, PAGE_COLUMNS, subsequent_indent=indent, break_on_hyphens=False)


def variable_of(setting: Setting) -> str:
    kind, text = setting.kind, code([setting.variable])
    if setting.inverts:
        return f"{text}, which says the opposite"
    if isinstance(kind, Number) and math.isfinite(kind.highest):
        return f"{text}, up to {highest(kind)}{'' if kind.unit == 'count' else f' {kind.unit}'}"
    return text


def entry(flag: Flag) -> Iterator[str]:
    """Its heading is the flag, or else the variable."""
    setting, names = flag.setting, flag.names
    # A short flag says little, so a long one stands beside it.
    shown = next((index + 1 for index, name in enumerate(names) if name.startswith("--")), 1)
    title = (
        f"{', '.join(names[:shown])} {flag.metavar or ''}".strip()
        if names
        else setting.variable
        if setting
        else ""
    )
    values = {
        "Default": flag.default,
        "Also accepted": code(names[shown:]),
        "To turn it off": code(flag.negations),
        "Variable": variable_of(setting) if setting else "",
        "Config key": code([setting.key]) if setting else "",
    }
    if values["Variable"] == code([title]):
        del values["Variable"]
    yield from ("", f"### `{title}`", "", *paragraph(f"{sentence(flag.help)} {flag.details}"))
    if lines := [f"- {label}: {value}" for label, value in values.items() if value]:
        yield from ("", *lines)


def ignored(flags: Sequence[Flag]) -> Iterator[str]:
    yield ""
    for reason in dict.fromkeys(flag.help for flag in flags):
        yield f"- {sentence(reason)}"
        for flag in (flag for flag in flags if flag.help == reason):
            text = code([*flag.names, *flag.negations])
            if setting := flag.setting:
                text += f" (variable `{setting.variable}`, config key `{setting.key}`)"
            yield from paragraph(f"{text}. {flag.details}" if flag.details else text, "  - ")
    yield from ("", *paragraph(f"{NO_EFFECT_VARIABLES}: {code(IGNORED_VARIABLES)}. {EXCEPTION}"))


def docs() -> Iterator[str]:
    for group, flags in FLAGS_BY_GROUP.items():
        yield from ("", f"## {TITLES.get(group, sentence(group)[:-1])}")
        if group in INTRODUCTIONS:
            yield from ("", *paragraph(INTRODUCTIONS[group]))
        yield from (
            ignored(flags) if group == "no effect" else (line for flag in flags for line in entry(flag))
        )
    yield from ("", "## Flags that hvdrun refuses", "", REFUSED, "")
    for reason in dict.fromkeys(REFUSED_FLAGS.values()):
        names = code(name for name, why in REFUSED_FLAGS.items() if why == reason)
        yield from paragraph(f"{names}: {reason}.", "- ")
    yield ""


PARTS = {
    "core/options.h": core_fields,
    "core/options.cpp": core_reads,
    "core/api/include/hvdcpp/options.h": public_fields,
    "core/api/include/hvdcpp/detail/session.h": public_sends,
    "core/api/settings.cpp": public_receives,
    "docs/options.md": docs,
}


def with_part(path: Path, lines: Iterable[str]) -> str:
    """The text of the file, with `lines` between its markers and indented as they are."""
    text = path.read_text()
    match = re.search(
        rf"^( *)\S+ {re.escape(BEGIN)}.*\n((?s:.*?))^ *\S+ {re.escape(END)}", text, re.MULTILINE
    )
    if not match:
        sys.exit(f"{path} lacks the comments '{BEGIN}' and '{END}'. Restore them from git.")
    part = "".join(f"{match[1]}{line}\n" for line in lines)
    return text[: match.start(2)] + part + text[match.end(2) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is outdated")
    is_check = parser.parse_args().check
    texts = {name: with_part(ROOT / name, part()) for name, part in PARTS.items()}
    outdated = [name for name, text in texts.items() if text != (ROOT / name).read_text()]
    if is_check and outdated:
        sys.exit(f"Not as the table of settings says: {', '.join(outdated)}. Run `python tools/settings.py`.")
    for name in outdated:
        (ROOT / name).write_text(texts[name])


if __name__ == "__main__":
    main()
