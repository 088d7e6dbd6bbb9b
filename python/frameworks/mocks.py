"""Imports a few real modules of a framework without the rest, which would need a GPU and dozens of packages."""

import importlib.abc
import importlib.machinery
import sys
from pathlib import Path
from typing import Any
from unittest import mock


def mock_all_but(real: tuple[str, ...], packages: tuple[str, ...], folder: Path) -> None:
    """From now on each module of `packages` is a mock, but for those in or under `real`, which come from `folder`.

    Get modules with `importlib.import_module`: `from package import module` would take any attribute of a mock.
    """
    sys.path.append(str(folder))
    sys.meta_path.insert(0, _Mocks(real, packages, folder))


class _Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, real: tuple[str, ...], packages: tuple[str, ...], folder: Path) -> None:
        self._real, self._packages, self._folder = real, packages, folder

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_real = any(name == real or name.startswith(f"{real}.") for real in self._real)
        if is_real or name.partition(".")[0] not in self._packages:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        # The path lets real modules be found under a mock.
        return mock.MagicMock(__path__=[str(self._folder.joinpath(*spec.name.split(".")))], __spec__=spec)

    def exec_module(self, module: object) -> None:
        pass
