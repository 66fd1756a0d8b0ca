"""Registers the built-in back ends."""

from collections.abc import Callable
from importlib.util import find_spec

from mlxcel.core import Backend, deferred, hookimpl


def _kernels_missing() -> str | None:
    if find_spec("mlxcel.backends.cpu._native"):
        return None
    return "its kernels were not built; reinstall mlxcel with a C++ compiler on the PATH"


@hookimpl
def mlxcel_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="cpu",
            create=deferred("mlxcel.backends.cpu.ops:CpuOps"),
            priority=0,
            unavailable=_kernels_missing,
        )
    )
    register(Backend(name="reference", create=deferred("mlxcel.backends.reference.ops:create")))
