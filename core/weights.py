"""A weight: a name, a shape, a storage type, and a way to read some of its rows.

Nothing is read until a back end asks, and then a few rows at a time, so loading never holds a
second copy of the model. A transform is a new weight that reads from the old one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mlxcel.core.step import Floats

Bytes = NDArray[np.uint8]

_SLAB_VALUES = 1 << 20
_SLAB_ALIGNMENT = 64


@dataclass(frozen=True)
class DType:
    """Each `block` consecutive values of a row take `block_bytes` bytes."""

    name: str
    block: int
    block_bytes: int

    @property
    def bits(self) -> float:
        """For each value, scales included."""
        return 8 * self.block_bytes / self.block


F32 = DType("F32", 1, 4)
F16 = DType("F16", 1, 2)
BF16 = DType("BF16", 1, 2)


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[int, int], Bytes]
    """read(start, stop) gives those rows as they are stored: [rows, row_bytes]."""

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return self.columns // self.dtype.block * self.dtype.block_bytes

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def slabs(self) -> Iterator[tuple[int, Bytes]]:
        """All rows, a megabyte or so at a time. Each slab starts at a multiple of 64 rows."""
        size = max(1, _SLAB_VALUES // self.columns // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT
        for start in range(0, self.rows, size):
            yield start, self.read(start, min(start + size, self.rows))

    def floats(self) -> Floats:
        """The whole weight, decoded."""
        values = np.empty((self.rows, self.columns), np.float32)
        for start, data in self.slabs():
            values[start : start + len(data)] = decode(data, self.dtype)
        return values.reshape(self.shape)

    def reordered(self, order: NDArray[np.intp]) -> "Weight":
        """Row i of the result is row order[i] of this weight."""
        if len(self.shape) == 1:
            return Weight.from_array(self.name, self.floats()[order])

        def read(start: int, stop: int) -> Bytes:
            rows = order[start:stop]
            first = int(rows.min())
            return self.read(first, int(rows.max()) + 1)[rows - first]

        return replace(self, read=read)

    @staticmethod
    def from_array(name: str, values: Floats) -> "Weight":
        rows = np.ascontiguousarray(values, "<f4").reshape(-1, values.shape[-1]).view(np.uint8)
        return Weight(name, values.shape, F32, lambda start, stop: rows[start:stop])


def decode(data: Bytes, dtype: DType) -> Floats:
    """[rows, row_bytes] to [rows, columns]."""
    if dtype == F32:
        return data.view("<f4")
    if dtype == F16:
        return data.view("<f2").astype(np.float32)
    if dtype == BF16:  # the top half of a float32
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)

    blocks = data.reshape(-1, dtype.block_bytes)
    values: Floats
    if dtype.name == "int8":  # see quantize.py for these two
        values = decode(blocks[:, :2], F16) * blocks[:, 2:].view(np.int8)
    elif dtype.name == "int4":
        pairs = blocks[:, 4:].reshape(len(blocks), -1, 16)
        codes = np.concatenate([pairs & 15, pairs >> 4], axis=-1).reshape(len(blocks), -1)
        values = decode(blocks[:, :2], F16) * codes + decode(blocks[:, 2:4], F16)
    else:
        import gguf  # slow to import, and the cpu back end reads these blocks itself

        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[dtype.name])
    return values.reshape(len(data), -1)
