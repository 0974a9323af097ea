"""Reads horovodrun's YAML file, each of whose keys stands for a flag.

The file is read as YAML's nodes and not as Python's values. Those would drop the first of two equal keys, and
take the type of a value from its looks: 0120 would be 80, and a file named `no` would be False.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.command_line.flags import ALL_FLAGS, GLOO, MPI, FlagValue
from hvdcpp._settings import Number

_FLAGS_BY_KEY = {flag.setting.key: flag for flag in ALL_FLAGS if flag.setting and flag.setting.key}
_SECTIONS = {key.partition(".")[0] for key in _FLAGS_BY_KEY}
_CONTROLLERS = {"mpi": MPI, "gloo": GLOO}
_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_NULL, _MERGE, _INT, _FLOAT = (f"tag:yaml.org,2002:{name}" for name in ("null", "merge", "int", "float"))


class _Entry(NamedTuple):
    key: str
    line: int
    value: yaml.Node


def read_config(path: str) -> tuple[list[FlagValue], list[str]]:
    """The file's values, and notices of unknown and repeated keys. horovodrun allows both."""
    given: dict[str, tuple[FlagValue, int]] = {}
    notices = []
    for key, line, node in _entries(path):
        if key != "controller" and key not in _FLAGS_BY_KEY:
            close = difflib.get_close_matches(key, [*_FLAGS_BY_KEY, "controller"], n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            notices.append(f"{path}: the key {key!r} is unknown and has no effect{hint}")
            continue
        try:
            value = _flag_value(key, node)
        except ValueError as error:
            raise UsageError(f"{path}: line {line}: {key}: {error}") from None
        earlier, earlier_line = given.get(key, (value, line))
        if (earlier.flag, earlier.value) != (value.flag, value.value):
            notices.append(
                f"{path}: {key} is repeated with another value; line {line} overrides line {earlier_line}"
            )
        given[key] = value, line
    return [value for value, _ in given.values()], notices


def _entries(path: str) -> list[_Entry]:
    """The values under their dotted keys, in order. A key that is left empty says nothing."""
    try:
        with open(path, "rb") as file:
            document = yaml.compose(file, yaml.SafeLoader)
        return [entry for entry in _flatten(path, document) if entry.value.tag != _NULL]
    except OSError as error:
        raise UsageError(f"--config-file: cannot read {path!r}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _flatten(path: str, document: yaml.Node | None) -> Iterator[_Entry]:
    if document is None or document.tag == _NULL:
        return
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path}: expected sections such as 'params:', with indented 'key: value' lines")
    for name, line, content in _items(document):
        if isinstance(content, yaml.MappingNode) and name != "controller":
            yield from (entry._replace(key=f"{name}.{entry.key}") for entry in _items(content))
        elif name in _SECTIONS and content.tag != _NULL:
            found = f"{content.value!r:.80}" if isinstance(content, yaml.ScalarNode) else "a list"
            raise UsageError(
                f"{path}: line {line}: {name}: expected indented 'key: value' lines, got {found}"
            )
        else:
            yield _Entry(name, line, content)


def _items(mapping: yaml.Node) -> list[_Entry]:
    """A mapping's entries, with those that `<<: *anchor` brings in and that it does not override."""
    if not isinstance(mapping, yaml.MappingNode):
        raise ValueError(f"line {mapping.start_mark.line + 1}: `<<` needs a section")
    own: list[_Entry] = []
    merged: list[yaml.Node] = []
    for key, value in mapping.value:
        line = key.start_mark.line + 1
        if key.tag == _MERGE:
            merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
        elif not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line}: a key must be a name")
        elif value.tag not in yaml.SafeLoader.yaml_constructors:
            raise ValueError(f"line {line}: the tag {value.tag!r} is unknown")
        else:
            own.append(_Entry(key.value, line, value))
    for source in merged:
        taken = {entry.key for entry in own}
        own += [entry for entry in _items(source) if entry.key not in taken]
    return own


def _flag_value(key: str, node: yaml.Node) -> FlagValue:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(
            f"expected one value, got a {'list' if isinstance(node, yaml.SequenceNode) else 'section'}"
        )
    text = node.value
    if key == "controller":
        if text.lower() not in _CONTROLLERS:
            raise ValueError(f"expected mpi or gloo, got {text!r}")
        return FlagValue(_CONTROLLERS[text.lower()], True, f"controller: {text}")
    flag = _FLAGS_BY_KEY[key]
    if flag.parse:
        is_number = flag.setting and isinstance(flag.setting.kind, Number) and node.tag in (_INT, _FLOAT)
        return FlagValue(flag, flag.parse(_in_decimal(text) if is_number else text), key)
    if text.lower() not in _TRUTH:
        raise ValueError(f"expected true or false, got {text!r}")
    return FlagValue(flag, _TRUTH[text.lower()], key)


def _in_decimal(number: str) -> str:
    """YAML's spellings that leave no doubt, as a flag would have them: 1_000, +5, 0x10 and 0b11."""
    digits = number.replace("_", "").removeprefix("+")
    return str(int(digits, 0)) if re.match("0[xb]", digits) else digits
