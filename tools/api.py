"""Writes the Python reference, docs/api*.md, from the docstrings, or with --check compares it.

A public name is one in the `__all__` of a public module, and it must have a docstring. Griffe reads the
source and imports nothing, so no framework has to be installed. The top of each page is written by hand.
"""

from __future__ import annotations

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
MARKER = "<!-- tools/api.py writes the rest of this page. -->\n"
SIGNATURE_COLUMNS = 84

SHARED_PAGE, HOROVOD_PAGE = "api.md", "api-horovod.md"
ADAPTERS = ("torch", "numpy", "tensorflow", "keras", "jax", "mxnet")
PACKAGES_WITH_A_PAGE = (*ADAPTERS, "ray", "spark")
# The sections of the shared page, by where an object is defined.
SHARED_SECTIONS = {
    "The job and its ranks": r"_core\.(lifecycle|session)\.(?!join)",
    "Reduction operations": r"_core\.ops\.",
    "Collectives that take no tensor": r"_core\.(objects\.|flags\.|handles\.|\w+\.(join|barrier))",
    "Process sets": r"_core\.process_sets\.",
    "Errors": r"_native\.",
    "Elastic training": r"_elastic\.state\.",
    "Compressors": r"_core\.compression\.",
    "What is available": r"_core\.capabilities\.",
    "Starting a job from Python": r"runner\.run$|_as_horovod\.",
}
# The names by which users know some default values.
PUBLIC_DEFAULTS = {
    "=NoneCompressor": "=Compression.none",
    "=_core.rank": "=rank",
    "=broadcast_packed": "=...",
}
# What a module's `__getattr__` supplies, and where that is defined.
LAZY_NAMES = {
    "hvdcpp.tensorflow": {"SyncBatchNormalization": "tensorflow.sync_batch_norm.SyncBatchNormalization"},
    "hvdcpp.tensorflow.elastic": {"TensorFlowKerasState": "keras._state.TensorFlowKerasState"},
}


@dataclass(frozen=True)
class Entry:
    """Where an object is described. Other modules that export it link there."""

    target: griffe.Object
    page: str
    section: str
    title: str

    def link(self, text: str) -> str:
        return f"[`{text}`]({self.page}#{self.title.lower().replace('.', '')})"


def public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    children = [child for child in module.members.values() if isinstance(child, griffe.Module)]
    for child in sorted(children, key=lambda child: (rank_of(child), child.name)):
        if not child.name.startswith("_"):
            yield from public_modules(child)


def rank_of(module: griffe.Module) -> tuple[bool, bool]:
    """An object is described under the first module that has it. These two repeat the names of others."""
    return page_of(module) == HOROVOD_PAGE, module.path == "hvdcpp.tensorflow"


def page_of(module: griffe.Module) -> str:
    package = [*module.path.split("."), ""][1]
    if package in PACKAGES_WITH_A_PAGE:
        return f"api-{package}.md"
    return HOROVOD_PAGE if package else SHARED_PAGE


def exports(module: griffe.Module) -> dict[str, griffe.Object]:
    lazy = LAZY_NAMES.get(module.path, {})
    found = {}
    for name in sorted({*map(str, module.exports or ()), *lazy}, key=str.lower):
        member = module.package[lazy[name]] if name in lazy else module[name]
        found[name] = member.final_target if member.is_alias else member
    return {name: target for name, target in found.items() if not target.is_module}


def definition(target: griffe.Object) -> griffe.Object:
    """For `allreduce = _publish(_collectives.allreduce, ...)`, the method that is published."""
    if isinstance(target, griffe.Attribute) and str(target.value).startswith("_publish("):
        method: griffe.Function = target.package["_core.collectives.Collectives"][target.name].final_target
        return method
    return target


def place(name: str, target: griffe.Object, module: griffe.Module) -> Entry:
    _, *parts = module.path.split(".")
    for section, pattern in SHARED_SECTIONS.items():
        if re.match(rf"hvdcpp\.({pattern})", target.path):
            prefix = {"Elastic training": "elastic.", "Starting a job from Python": "hvdcpp."}.get(
                section, ""
            )
            return Entry(target, SHARED_PAGE, section, prefix + name)
    section = f"`{module.path}`"
    if len(parts) == 1 and parts[0] in ADAPTERS:
        is_collective = re.search(r"collectives\.|_objects\.", definition(target).path)
        section = "Collectives" if is_collective else "Training"
    return Entry(target, page_of(module), section, ".".join([*parts[1:][-1:], name]))


def page_link(mention: re.Match[str]) -> str:
    title = (ROOT / mention[0]).read_text().partition("\n")[0].removeprefix("# ")
    return f"[{title}]({mention[1]})"


def description(target: griffe.Object) -> str:
    if not target.docstring:
        sys.exit(f"{target.path} is public, and has no docstring.")
    return re.sub(r"docs/([\w-]+\.md)", page_link, target.docstring.value)


def signature(name: str, function: griffe.Object) -> Iterator[str]:
    if not isinstance(function, griffe.Function):
        return
    words: list[str] = []
    kinds = griffe.ParameterKind
    for parameter in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**", None: ""}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        if parameter.name not in ("self", "cls"):
            words.append(stars + parameter.name + PUBLIC_DEFAULTS.get(default, default))
    text = f"{name}({', '.join(words)})"
    yield "\n".join(["```python", *textwrap.wrap(text, SIGNATURE_COLUMNS, subsequent_indent="    "), "```"])


def class_members(cls: griffe.Class) -> Iterator[str]:
    for name, member in cls.members.items():
        if name[0] == "_" or isinstance(member, griffe.Alias):
            continue
        # The base class or the interface describes what is overridden.
        is_override = bool(cls.bases) or name in ("compress", "decompress")
        is_method = member.is_function or "property" in member.labels
        if member.docstring or (is_method and not is_override):
            yield from (f"#### `.{name}`", *signature(name, member), description(member))


def paragraphs(entry: Entry, entries: dict[str, Entry]) -> Iterator[str]:
    target, name = definition(entry.target), entry.title.rpartition(".")[2]
    yield f"### `{entry.title}`"
    if not isinstance(target, griffe.Class):
        yield from (*signature(name, target), description(target))
        return
    if "__init__" in target.members:
        yield from signature(name, target["__init__"])
    yield description(target)
    bases = [entries[base.path] for base in target.mro() if base.path in entries]
    if bases:
        yield f"It is a subclass of {bases[0].link(bases[0].title)}."
    yield from class_members(target)


def references(module: griffe.Module, entries: dict[str, Entry]) -> Iterator[str]:
    """The names of `module` that are described under another one."""
    if whole := re.search(r"(?m)^from (\S+) import \*", module.source):
        yield f"- `{module.path}` has all names of `{whole[1]}`."
        return
    links = [
        entries[target.path].link(name)
        for name, target in exports(module).items()
        if entries[target.path] != place(name, target, module) or entries[target.path].page == SHARED_PAGE
    ]
    if links:
        yield f"- `{module.path}` has " + ",\n  ".join(links) + "."


def pages() -> dict[str, list[str]]:
    package = griffe.load(
        "hvdcpp", search_paths=[ROOT / "bindings/python"], allow_inspection=False, resolve_aliases=True
    )
    assert isinstance(package, griffe.Module)
    modules = list(public_modules(package))
    entries: dict[str, Entry] = {}
    for module in modules:
        for name, target in exports(module).items():
            entries.setdefault(target.path, place(name, target, module))

    order = [*SHARED_SECTIONS, "Training", "Collectives"]
    result: dict[str, list[str]] = {}
    for page in dict.fromkeys(map(page_of, modules)):
        own = [entry for entry in entries.values() if entry.page == page]
        text = result[page] = []
        for section in dict.fromkeys([*order, *(entry.section for entry in own)]):
            members = sorted((each for each in own if each.section == section), key=sort_key)
            text += [f"## {section}"] if members else []
            text += [paragraph for entry in members for paragraph in paragraphs(entry, entries)]
        links = [line for each in modules if page_of(each) == page for line in references(each, entries)]
        if page != SHARED_PAGE and links:
            text += ["## Names that are described elsewhere", "\n".join(links)]
    return result


def sort_key(entry: Entry) -> tuple[bool, str]:
    """What every script starts with comes first."""
    is_first = re.fullmatch(r"init|Distributed(Optimizer|GradientTape)|RayExecutor", entry.title)
    return not is_first, entry.title.lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is outdated")
    is_check = parser.parse_args().check
    outdated = {}
    for name, body in pages().items():
        text = (ROOT / "docs" / name).read_text()
        if MARKER not in text:
            sys.exit(f"docs/{name} lacks the line {MARKER.strip()}. Restore it from git.")
        # ruff would give each parameter of a signature a line of its own.
        written = text.partition(MARKER)[0] + MARKER + "\n\n".join(["<!-- fmt: off -->", *body]) + "\n"
        if written != text:
            outdated[name] = written
    if is_check and outdated:
        sys.exit(f"Not as the docstrings say: {', '.join(outdated)}. Run `.venv/bin/python tools/api.py`.")
    for name, written in outdated.items():
        (ROOT / "docs" / name).write_text(written)


if __name__ == "__main__":
    main()
