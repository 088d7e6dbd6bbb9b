"""Describes the installed Python package and command as lists of facts, one to a line.

A later release may add facts. It breaks a program only if one of the recorded facts stops being true.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vmheap

ROOT = Path(__file__).resolve().parents[2]
COMMAND = Path(sys.executable).with_name("vmheap")
JSON_TYPES = {bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list", dict: "an object"}


def of_package() -> list[str]:
    facts: list[str] = []
    for module in (vmheap, vmheap.torch):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            facts += _of_class(path, value) if inspect.isclass(value) else _of_function(path, value)
    return facts


def _of_class(path: str, value: type) -> Iterator[str]:
    yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:])
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield f"{path}.{field.name} is a field of type {getattr(field.type, '__name__', field.type)}"
    elif issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name} is {member.value!r}" for member in value)
    elif not issubclass(value, Exception):
        for name, member in inspect.getmembers(value):
            if name.startswith("_") and name not in ("__enter__", "__exit__"):
                continue
            if isinstance(member, property):
                yield f"{path}.{name} is a property"
            else:
                yield from _of_function(f"{path}.{name}", member)


def _of_function(path: str, function: Any) -> Iterator[str]:
    parameters = list(inspect.signature(function).parameters.values())
    required = [
        it for it in parameters if it.default is it.empty and it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    ]
    yield f"{path} needs ({', '.join(it.name for it in required)})"
    for position, it in enumerate(parameters):
        if it.name == "self":
            continue
        default = "" if it.default is it.empty else f" = {it.default!r}"
        if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD):
            yield f"{path} takes {it.name}{default} at position {position}"
        if it.kind in (it.KEYWORD_ONLY, it.POSITIONAL_OR_KEYWORD):
            yield f"{path} takes {it.name}{default} by name"


def of_command(release: Path, gpu: dict[str, str]) -> list[str]:
    """Runs each line of the release's `commands.txt`. `gpu` are the variables that put a process on the test driver."""
    facts: list[str] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "trace/tests/fixtures", folder, dirs_exist_ok=True)
        shutil.copy(release / "trace.csv", folder)
        for line in (release / "commands.txt").read_text().splitlines():
            if line and not line.startswith("#"):
                facts += _of_line(line, folder, gpu)
    return list(dict.fromkeys(facts))


def _of_line(line: str, folder: Path, gpu: dict[str, str]) -> Iterator[str]:
    words = shlex.split(line)
    variables = dict(word.split("=", 1) for word in words if word.startswith("FLAGS_"))
    arguments = [word for word in words if not word.startswith("FLAGS_")]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLAGS_")}
    before = set(folder.iterdir())
    with (folder / "trace.csv").open() as trace:
        done = subprocess.run(
            [COMMAND, *arguments],
            cwd=folder,
            env=inherited | {"LD_LIBRARY_PATH": gpu["LD_LIBRARY_PATH"]} | variables,
            stdin=trace,
            capture_output=True,
            text=True,
        )
    yield f"`{line}` exits with {done.returncode}"
    if "--help" in arguments:
        for option in re.findall(r"(?m)^ +(?:(-\w), )?(--[\w-]+)", done.stdout):
            yield from (f"`{line}` lists {spelling}" for spelling in option if spelling)
    if "--json" in arguments and done.stdout:
        printed = json.loads(done.stdout)
        yield from _of_json(f"{arguments[0]} --json: ", printed)
        if arguments[0] == "flags":
            yield from (f"`{line}` sets {name} to {printed[name]['value']!r}" for name in variables if name in printed)
    for file in sorted(set(folder.iterdir()) - before):
        if file.suffix in (".csv", ".gz", ".html", ".json"):
            yield f"`{line}` writes {file.name}"
        if file.suffix == ".json":
            yield from _of_json(f"{arguments[0]}'s report: ", json.loads(file.read_text()))


def _of_json(path: str, value: Any) -> Iterator[str]:
    yield f"{path} exists"
    if value is not None:
        yield f"{path} is {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _of_json(f"{path}.{name}", member)
    elif isinstance(value, list):
        for member in value:
            yield from _of_json(f"{path}[]", member)
