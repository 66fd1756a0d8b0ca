"""Quantization at load: each group of columns is rounded to the nearest of evenly spaced levels.

int8 block:  scale (half), then a signed code for each column.   value = scale * code
int4 block:  scale, offset (halves), then 16 bytes for each 32 columns, where byte i holds column i
             in its low nibble and column i + 16 in its high one.  value = scale * code + offset

With groups of 32 these are GGUF's Q8_0 and Q4_1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlxcel.core.errors import InvalidRequest
from mlxcel.core.ops import Matrix, Packer, Vector
from mlxcel.core.step import Floats
from mlxcel.core.weights import Bytes, DType, Weight, decode

GROUP_SIZES = tuple(range(32, 257, 32))


def quantized_type(name: str, group: int) -> DType:
    if name not in ("int8", "int4"):
        raise InvalidRequest(f"--quantization must be int8 or int4, not {name!r}", "quantization")
    if group not in GROUP_SIZES:
        raise InvalidRequest(
            f"--quant-group-size must be a multiple of 32 up to 256, not {group}",
            "quant_group_size",
        )
    return DType(name, group, 2 + group if name == "int8" else 4 + group // 2)


def quantize(weight: Weight, dtype: DType) -> Weight:
    """A weight that is already this small stays as it is."""
    if weight.dtype.bits <= dtype.bits + 0.5:  # the half bit is for scales, which vary by group
        return weight
    if weight.columns % dtype.block:
        sizes = [str(size) for size in GROUP_SIZES if weight.columns % size == 0]
        fix = f"use --quant-group-size {' or '.join(sizes)}" if sizes else "drop --quantization"
        raise InvalidRequest(
            f"{weight.name} has {weight.columns} columns, which groups of {dtype.block} "
            f"do not divide; {fix}",
            "quant_group_size",
        )
    encode = _int8_blocks if dtype.name == "int8" else _int4_blocks

    def read(start: int, stop: int) -> Bytes:
        groups = decode(weight.read(start, stop), weight.dtype).reshape(-1, dtype.block)
        return encode(groups).reshape(stop - start, -1)

    return replace(weight, dtype=dtype, read=read)


@dataclass(frozen=True)
class Quantizing:
    """A packer that quantizes each matrix on its way to another."""

    packer: Packer
    dtype: DType

    def pack(self, *weights: Weight, biases: Sequence[Weight | None] = ()) -> Matrix:
        return self.packer.pack(*(quantize(w, self.dtype) for w in weights), biases=biases)

    def vector(self, weight: Weight) -> Vector:
        return self.packer.vector(weight)


def _int8_blocks(groups: Floats) -> Bytes:
    scale = _fold(np.maximum, np.abs(groups)) / np.float32(127)
    codes = np.rint(groups * _inverse(scale)).astype(np.int8)
    return np.hstack([_half(scale), codes.view(np.uint8)])


def _int4_blocks(groups: Floats) -> Bytes:
    offset = _fold(np.minimum, groups)
    scale = (_fold(np.maximum, groups) - offset) / 15
    codes = np.rint((groups - offset) * _inverse(scale)).astype(np.uint8).reshape(-1, 2, 16)
    pairs = (codes[:, 0] | codes[:, 1] << 4).reshape(len(groups), -1)
    return np.hstack([_half(scale), _half(offset), pairs])


def _fold(combine: np.ufunc, groups: Floats) -> Floats:
    """[groups, size] to [groups, 1]. NumPy reduces short rows slowly, so they become columns."""
    folded: Floats = combine.reduce(np.ascontiguousarray(groups.T))
    return folded[:, None]


def _inverse(scale: Floats) -> Floats:
    inverse: Floats = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-30)
    return inverse


def _half(values: Floats) -> Bytes:
    return values.astype("<f2").view(np.uint8)
