"""Reads horovodrun's YAML file, each of whose keys stands for a flag."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

import yaml

from hvdcpp._launcher.base.errors import UsageError
from hvdcpp._launcher.command_line.flags import ALL_FLAGS, GLOO, MPI, FlagValue

_FLAGS_BY_KEY = {flag.setting.key: flag for flag in ALL_FLAGS if flag.setting and flag.setting.key}
_SECTIONS = {key.partition(".")[0] for key in _FLAGS_BY_KEY}
_CONTROLLERS = {"mpi": MPI, "gloo": GLOO}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def read_config(path: str) -> tuple[list[FlagValue], list[str]]:
    """The file's values, and a notice for each unknown key. That is no error, since horovodrun allows it."""
    given, notices = [], []
    for key, value in _entries(path):
        if key == "controller" or key in _FLAGS_BY_KEY:
            try:
                given.append(_flag_value(key, value))
            except ValueError as error:
                raise UsageError(f"{path}: {key}: {error}") from None
        else:
            close = difflib.get_close_matches(key, [*_FLAGS_BY_KEY, "controller"], n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            notices.append(f"{path}: the key {key!r} is unknown and has no effect{hint}")
    return given, notices


def _load(path: str) -> object:
    try:
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except OSError as error:
        raise UsageError(f"--config-file: cannot read {path!r}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _entries(path: str) -> Iterator[tuple[str, object]]:
    """Dotted keys and their values. A key that is left empty says nothing."""
    document = _load(path)
    if not isinstance(document, (dict, type(None))):
        raise UsageError(f"{path}: expected sections such as 'params:', with indented 'key: value' lines")
    for name, content in (document or {}).items():
        if isinstance(content, dict) and name != "controller":
            yield from ((f"{name}.{key}", value) for key, value in content.items() if value is not None)
        elif name in _SECTIONS and content is not None:
            raise UsageError(f"{path}: {name}: expected indented 'key: value' lines, got {content!r:.80}")
        elif content is not None:
            yield str(name), content


def _flag_value(key: str, value: object) -> FlagValue:
    if isinstance(value, (dict, list)):
        raise ValueError(f"expected one value, got a {'list' if isinstance(value, list) else 'section'}")
    text = str(value)
    if key == "controller":
        if text.lower() not in _CONTROLLERS:
            raise ValueError(f"expected mpi or gloo, got {text!r}")
        return FlagValue(_CONTROLLERS[text.lower()], True, f"controller: {text}")
    flag = _FLAGS_BY_KEY[key]
    if flag.parse:
        return FlagValue(flag, flag.parse(text), key)
    if text.lower() not in _TRUTH:
        raise ValueError(f"expected true or false, got {text!r}")
    return FlagValue(flag, _TRUTH[text.lower()], key)
