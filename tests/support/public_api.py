"""The public API, read from the package.

After a deliberate change, `python -m tests.support.public_api` rewrites the pin and docs/api.md.
"""

import dataclasses
import enum
import importlib
import inspect
import itertools
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PIN = ROOT / "tests" / "public_api.txt"
PAGE = ROOT / "docs" / "api.md"

MODULES = {
    "ortlite": "[Sessions](sessions.md) and [tensors](tensors.md).",
    "ortlite.allocators": "Memory on the host and on devices; see [tensors](tensors.md).",
    "ortlite.data_transfer": "Copies between memories; see [tensors](tensors.md).",
    "ortlite.sparse": "Conversions that return a `Status`; see [tensors](tensors.md).",
    "ortlite.ops": "[Operators as functions](ops.md), and [convolution](convolution.md).",
    "ortlite.tools": "Rewriting model files, as [the command line](cli.md) does.",
    "ortlite.compress": "Pruning that keeps accuracy; see [compressing](compress.md).",
    "ortlite.backend": "The standard `onnx.backend` interface; see [operators](operators.md).",
    "ortlite.compat": "ONNX Runtime's names, with its meanings; see [switching](switching.md).",
}

INTRODUCTION = """# API

These names and signatures are the public API, and a test holds the package to them. Anything else
may change. `help(name)` gives the types and the details.

This page is generated from the package by `python -m tests.support.public_api`.
"""


class Entry(NamedTuple):
    signature: str
    summary: str = ""


def public_api():
    """The entries of each public module: functions first, then classes with their members."""
    api, seen = {}, {}
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        items = {name: getattr(module, name) for name in module.__all__}
        api[module_name] = entries = []
        for name in sorted(items, key=lambda name: (inspect.isclass(items[name]), name.lower())):
            item = items[name]
            if item in seen:
                entries.append(Entry(f"{name} = {seen[item]}"))
            elif inspect.isclass(item):
                entries += _class_entries(name, item, seen)
            else:
                entries.append(Entry(name + _parameters(item), _summary(item)))
            seen.setdefault(item, f"{module_name}.{name}")
    return api


def pinned_lines(api):
    return [f"{module}.{entry.signature}" for module in api for entry in api[module]]


def page(api):
    sections = [INTRODUCTION]
    for module, entries in api.items():
        table = "".join(["| Name | Summary |\n|---|---|\n", *_rows(entries)])
        sections.append(f"## {module}\n\n{MODULES[module]}\n\n{table}")
    return "\n".join(sections)


def _rows(entries):
    """The members of a class whose names say it all share its last row."""
    for _, group in itertools.groupby(entries, lambda entry: re.match(r"\w+", entry.signature)[0]):
        first, *members = group
        for entry in [first, *(member for member in members if member.summary)]:
            yield f"| `{entry.signature}` | {entry.summary} |\n"
        if plain := [f"`{member.signature}`" for member in members if not member.summary]:
            yield f"| {', '.join(plain)} | |\n"


def _class_entries(name, cls, seen):
    if issubclass(cls, enum.Enum):
        members = ", ".join(f"{member.name}={member.value}" for member in cls)
        return [Entry(f"{name}: {members}", _summary(cls))]
    own = [base for base in cls.__mro__ if base.__module__.startswith("ortlite.")]
    parent = next((seen[base] for base in own[1:] if base in seen), None)
    is_made_directly = any("__init__" in vars(base) for base in own) and not _is_opaque(cls)
    heading = name + (_parameters(cls) if is_made_directly else "")
    entries = [Entry(f"{heading} extends {parent}" if parent else heading, _summary(cls))]
    members = {}
    for base in reversed([base for base in own if base not in seen]):
        members |= vars(base)
    fields = cls.__dataclass_fields__ if dataclasses.is_dataclass(cls) else {}
    for member_name, member in members.items():
        if member_name.startswith("_") or member_name in fields:
            continue
        if isinstance(member, property):
            entries.append(Entry(f"{name}.{member_name}", _summary(member)))
        elif callable(method := getattr(cls, member_name)):
            entries.append(Entry(f"{name}.{member_name}{_parameters(method)}", _summary(method)))
    return entries


def _is_opaque(cls):
    """Whether its constructor takes only private arguments: factories make it."""
    names = list(inspect.signature(cls).parameters)
    return bool(names) and all(name.startswith("_") for name in names)


def _parameters(function):
    """Names, kinds and defaults. The text of annotations varies with NumPy's version."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


class _Text(str):
    __repr__ = str.__str__


def _default(parameter):
    value = parameter.default
    if isinstance(value, enum.Enum):
        return _Text(value.name)
    is_plain = value is parameter.empty or not repr(value).startswith("<")
    return value if is_plain else _Text("...")


def _summary(item):
    text = item.__doc__ or ""
    if inspect.isclass(item) and text.startswith(f"{item.__name__}("):  # dataclass wrote it
        return ""
    return " ".join(text.split("\n\n")[0].split()).replace("|", r"\|")


if __name__ == "__main__":
    current = public_api()
    PIN.write_text("\n".join(pinned_lines(current)) + "\n", "utf-8")
    PAGE.write_text(page(current), "utf-8")
