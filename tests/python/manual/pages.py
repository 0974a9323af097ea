"""Turns the code blocks of a page into files and commands, by the rules in README.md beside this file."""

from __future__ import annotations

import ast
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml
from markdown_it import MarkdownIt

_LANGUAGES = ("python", "cpp", "cmake", "yaml", "sh")
# A block in one of these would look like an example, and never run.
_MISLEADING_LANGUAGES = ("", "bash", "c++", "console", "py", "pycon", "python3", "shell", "yml")
_FILE_NAME = re.compile(r"(?:#!.*\n)?(?:#|//) ((?:[\w-]+/)*[\w-]+\.\w+)\n")
_EXEMPTION = re.compile(r"\s*<!-- not run: \S.*-->\s*")


class PageError(Exception):
    pass


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    code: str
    exempt: bool


@dataclass
class Examples:
    files: dict[str, str] = field(default_factory=dict)
    commands: str = ""


def blocks_of(page: str) -> Iterator[Block]:
    lines = ["", *page.splitlines()]
    for token in MarkdownIt().parse(page):
        if token.type == "fence" and token.info in (*_LANGUAGES, *_MISLEADING_LANGUAGES):
            start = token.map[0]
            # Formatters put an empty line after a comment.
            before = next((line for line in lines[start::-1] if line.strip()), "")
            yield Block(start + 1, token.info, token.content, bool(_EXEMPTION.fullmatch(before)))


def examples_of(page: str) -> Examples:
    examples, latest_python = Examples(), None
    for block in blocks_of(page):
        _check_syntax(block)
        if block.exempt:
            continue
        if named := _FILE_NAME.match(block.code):
            if named[1] in examples.files:
                raise PageError(f"line {block.line}: an earlier block is already saved as {named[1]}")
            examples.files[named[1]] = block.code
            latest_python = named[1] if block.language == "python" else latest_python
        elif block.language == "python":
            if latest_python is None:
                raise PageError(f"line {block.line}: no Python file comes before this block; name its file")
            examples.files[latest_python] += "\n" + block.code
        elif block.language == "sh":
            examples.commands += block.code
    unused = {name for name in examples.files if name.endswith(".py")} - _used_files(examples)
    if unused:
        raise PageError(f"no command runs {', '.join(sorted(unused))}")
    return examples


def _check_syntax(block: Block) -> None:
    try:
        if block.language in _MISLEADING_LANGUAGES:
            raise SyntaxError(f"mark it as text or as one of {', '.join(_LANGUAGES)}")
        if block.language == "python":
            ast.parse(block.code)
        elif block.language == "yaml":
            list(yaml.safe_load_all(block.code))
        elif block.language == "sh":
            checked = subprocess.run(["bash", "-n"], input=block.code, capture_output=True, text=True)
            if checked.returncode:
                raise SyntaxError(checked.stderr)
    except (SyntaxError, yaml.YAMLError) as error:
        raise PageError(f"line {block.line}: invalid `{block.language}` block: {error}") from None


def _used_files(examples: Examples) -> set[str]:
    """The saved files that the commands name or import, directly or through one another."""
    used, unread = set(), [examples.commands]
    while unread:
        code = re.sub(r"(?m)(^|\s)#.*", "", unread.pop())
        for name in examples.files.keys() - used:
            module = re.escape(name.removesuffix(".py").replace("/", "."))
            if re.search(rf"(?<![\w-]){re.escape(name)}\b|(\bimport|\bfrom|-m) {module}\b", code):
                used.add(name)
                unread.append(examples.files[name])
    return used
