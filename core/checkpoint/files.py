"""Tensors that stay in their files until they are needed."""

import re
from pathlib import Path

import numpy as np

from mlxcel.core.config import REFETCH, unreadable
from mlxcel.core.errors import CheckpointError
from mlxcel.core.weights import Bytes, DType, Weight

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def gguf_parts(name: str) -> list[str]:
    """The names of all parts of a split file, given any of them. A whole file is its only part."""
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{index:05}-of-{count}{suffix}" for index in range(1, int(count) + 1)]


def cut_short(path: Path, what: str) -> CheckpointError:
    return CheckpointError(f"{path} is cut short: {what} runs past the end of the file; {REFETCH}")


def stored_weight(
    path: Path, file_size: int, offset: int, name: str, shape: tuple[int, ...], dtype: DType
) -> Weight:
    # Plain reads, not a mapping: mapped pages would count against the process beside the packed
    # copy, and a file that shrank would end it with SIGBUS.
    def read(start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, weight.row_bytes), np.uint8)
        try:
            with path.open("rb") as file:
                file.seek(offset + start * weight.row_bytes)
                size = file.readinto(rows.data)
        except OSError as error:
            raise unreadable(path, error) from None
        if size != rows.nbytes:
            raise cut_short(path, f"tensor {name}")
        return rows

    weight = Weight(name, shape, dtype, read)
    if weight.columns % dtype.block:
        raise CheckpointError(f"{path}: {name} is not made of whole {dtype.name} blocks; {REFETCH}")
    if offset + weight.nbytes > file_size:
        raise cut_short(path, f"tensor {name}")
    return weight
