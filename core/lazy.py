"""Exports that are imported on first use.

Every start imports each plugin's package, and a command such as `mlxcel arch` should not wait for
NumPy or a tokenizer that it never uses.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any


def exports(package: str, modules: Sequence[str]) -> Callable[[str], Any]:
    """A `__getattr__` that looks for a name of the package's `__all__` in each module in turn."""

    def find(name: str) -> Any:
        if name in sys.modules[package].__all__:
            for module in modules:
                if name in (names := vars(import_module(f"{package}.{module}"))):
                    return names[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
