"""Packs weights for the native kernels, and records operations for them to replay.

No operation computes anything when it is called. It checks its shapes, since native code trusts
them, and returns a symbol for its result.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from mlxcel.backends.cpu import _native
from mlxcel.backends.cpu._native import Program
from mlxcel.backends.cpu.recording import Recording, Symbol
from mlxcel.core import (
    Activation,
    InvalidRequest,
    PagedKV,
    Rotary,
    Step,
    Storage,
    Unsupported,
    Weight,
)
from mlxcel.core.step import Floats

Parts = list[_native.Matrix]

# Types with no kernel of their own (kernels/blocks.h).
_WIDENED = {"Q2_K": "int8", "Q3_K": "Q6_K", "IQ4_NL": "Q8_0"}


class CpuOps:
    page_size = _native.PAGE_TOKENS

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        usable = _native.instruction_sets()
        self._instruction_set = instruction_set or os.environ.get("MLXCEL_CPU_KERNELS") or usable[0]
        if self._instruction_set not in usable:
            raise Unsupported(
                f"there are no {self._instruction_set!r} kernels for this processor; "
                f"set MLXCEL_CPU_KERNELS to {' or '.join(usable)}, or unset it"
            )
        if threads > _native.MAX_THREADS:
            raise InvalidRequest(f"--threads must be {_native.MAX_THREADS} or fewer", "threads")
        self._threads = threads
        self._arena = _native.Arena()
        self._recording = Recording()
        self.description = f"{self._instruction_set}, {threads} thread{'s' * (threads > 1)}"

    def storage(self, weight: Weight) -> Storage:
        if len(weight.shape) == 1:
            return Storage("F32", 4 * weight.columns)
        dtype = weight.dtype
        size = _native.Matrix.size_of(dtype.name, weight.rows, weight.columns, dtype.block)
        return Storage(_WIDENED.get(dtype.name, dtype.name), size)

    def pack(self, *weights: Weight, biases: Sequence[Weight | None] = ()) -> Parts:
        parts = []
        for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
            matrix = _native.Matrix(
                self._arena,
                weight.dtype.name,
                weight.rows,
                weight.columns,
                weight.dtype.block,
                bias.floats().tolist() if bias else [],
            )
            for start, rows in weight.slabs():
                matrix.write(start, rows, self._threads)
            parts.append(matrix)
        return parts

    def vector(self, weight: Weight) -> Floats:
        return weight.floats()

    def state_bytes(self, spec: PagedKV) -> int:
        if spec.head_dim > _native.MAX_HEAD_DIM:
            raise Unsupported(
                f"the cpu back end takes heads of up to {_native.MAX_HEAD_DIM} dimensions, "
                f"not {spec.head_dim}; use --backend reference"
            )
        padded_dim = spec.head_dim + -spec.head_dim % 16
        return 2 * 2 * self.page_size * spec.heads * padded_dim  # keys and values, in halves

    def state(self, spec: PagedKV, pages: int) -> _native.KvCache:
        return _native.KvCache(pages, spec.heads, spec.head_dim)

    def embed(self, table: Parts, step: Step) -> Symbol:
        _expect(len(table) == 1, "an embedding table is one weight")
        return self._recording.add(Program.embed, table[0], width=table[0].columns)

    def given(self, step: Step, width: int) -> Symbol:
        return self._recording.add(Program.given, width=width)

    def linear(
        self,
        x: Symbol,
        matrix: Parts,
        *,
        act: Activation | None = None,
        gated: bool = False,
        add: Symbol | None = None,
    ) -> Symbol:
        rows = [part.rows for part in matrix]
        width = rows[0] if gated else sum(rows)
        _expect(all(part.columns == x.width for part in matrix), "the input must fit the matrix")
        _expect(not gated or rows == [width, width], "a gated matrix is two of one shape")
        if add is not None:
            _expect((add.width, add.per_output) == (width, x.per_output), "`add` must fit")
        activation = _native.Activation[act or "none"]
        return self._recording.add(
            Program.linear, matrix, activation, gated, x, add, width=width, per_output=x.per_output
        )

    def split(self, x: Symbol, *widths: int) -> Sequence[Symbol]:
        _expect(sum(widths) == x.width and min(widths) > 0, "the widths must add up to the input's")
        starts = itertools.accumulate(widths, initial=x.start)
        return [replace(x, start=s, width=w) for s, w in zip(starts, widths, strict=False)]

    def norm(self, x: Symbol, weight: Floats, eps: float) -> Symbol:
        _expect(x.width % len(weight) == 0, "the weight must divide the input")
        return self._recording.add(
            Program.rms_norm, weight.tolist(), eps, x, width=x.width, per_output=x.per_output
        )

    def rope(self, x: Symbol, rotary: Rotary, step: Step) -> Symbol:
        whole_heads = x.width % (2 * len(rotary.frequencies)) == 0
        _expect(whole_heads and not x.per_output, "rope takes whole heads for each token")
        return self._recording.add(Program.rope, rotary.frequencies, rotary.scale, x, width=x.width)

    def attend(
        self, q: Symbol, k: Symbol, v: Symbol, step: Step, state: _native.KvCache, *, scale: float
    ) -> Symbol:
        _expect(k.width == v.width == state.heads * state.head_dim, "k and v must fit the cache")
        _expect(q.width % k.width == 0, "the KV heads must divide the query heads")
        _expect(not any(x.per_output for x in (q, k, v)), "attention takes every token")
        return self._recording.add(Program.attend, state, scale, q, k, v, width=q.width)

    def take(self, x: Symbol, step: Step) -> Symbol:
        _expect(not x.per_output, "the outputs were already taken")
        return self._recording.add(Program.take, x, width=x.width, per_output=True)

    def compile(self, forward: Callable[[Step], Symbol]) -> Callable[[Step], Floats]:
        self._recording = Recording()
        result = forward(cast(Step, None))  # a family passes the step along and never looks inside
        return self._recording.finish(result, Program(self._instruction_set, self._threads))


def _expect(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(rule)
