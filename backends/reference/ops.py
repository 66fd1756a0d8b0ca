"""Each operation in float32, written to be read. The other back ends are tested against this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from mlxcel.core import Activation, Ops, PagedKV, Rotary, Step, Storage, Weight
from mlxcel.core.step import Floats


@dataclass(frozen=True)
class Dense:
    weight: Floats  # [outputs, inputs]
    bias: Floats  # [outputs]


@dataclass(frozen=True)
class Cache:
    keys: Floats  # [pages * page_size, heads, head_dim]
    values: Floats


def silu(x: Floats) -> Floats:
    sigmoid: Floats = (1 + np.tanh(x / 2)) / 2  # a form that cannot overflow
    return x * sigmoid


def gelu_tanh(x: Floats) -> Floats:
    gate: Floats = (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    return x * gate


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


ACTIVATIONS = {"silu": silu, "gelu_tanh": gelu_tanh}


@dataclass(frozen=True)
class ReferenceOps:
    threads: int
    page_size: int = 16
    description: str = "NumPy, float32"

    def storage(self, weight: Weight) -> Storage:
        return Storage("F32", 4 * weight.rows * weight.columns)

    def pack(self, *weights: Weight, biases: Sequence[Weight | None] = ()) -> Dense:
        pairs = zip(weights, biases or [None] * len(weights), strict=True)
        return Dense(
            np.concatenate([weight.floats() for weight in weights]),
            np.concatenate([b.floats() if b else np.zeros(w.rows, np.float32) for w, b in pairs]),
        )

    def vector(self, weight: Weight) -> Floats:
        return weight.floats()

    def state_bytes(self, spec: PagedKV) -> int:
        return 2 * 4 * self.page_size * spec.heads * spec.head_dim

    def state(self, spec: PagedKV, pages: int) -> Cache:
        shape = (pages * self.page_size, spec.heads, spec.head_dim)
        return Cache(np.zeros(shape, np.float32), np.zeros(shape, np.float32))

    def embed(self, table: Dense, step: Step) -> Floats:
        return table.weight[step.tokens]

    def given(self, step: Step, width: int) -> Floats:
        if step.embeddings is None or step.embeddings.shape[1] != width:
            raise ValueError("the step has no embeddings of this width")
        return step.embeddings

    def linear(
        self,
        x: Floats,
        matrix: Dense,
        *,
        act: Activation | None = None,
        gated: bool = False,
        add: Floats | None = None,
    ) -> Floats:
        y = x @ matrix.weight.T + matrix.bias
        if gated:
            y, up = np.split(y, 2, axis=1)
        if act:
            y = ACTIVATIONS[act](y)
        if gated:
            y = y * up
        return y if add is None else y + add

    def split(self, x: Floats, *widths: int) -> Sequence[Floats]:
        return np.split(x, np.cumsum(widths[:-1], dtype=int), axis=1)

    def norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        runs = x.reshape(-1, len(weight))
        rms: Floats = np.sqrt(np.mean(runs**2, axis=1, keepdims=True) + eps)
        return (runs / rms * weight).reshape(x.shape)

    def rope(self, x: Floats, rotary: Rotary, step: Step) -> Floats:
        frequencies = np.array(rotary.frequencies, np.float32)
        angles = step.positions.astype(np.float32)[:, None, None] * frequencies
        cos, sin = np.cos(angles) * rotary.scale, np.sin(angles) * rotary.scale
        heads = x.reshape(len(x), -1, 2 * len(frequencies))
        a, b = np.split(heads, 2, axis=2)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(x.shape)

    def attend(
        self, q: Floats, k: Floats, v: Floats, step: Step, state: Cache, *, scale: float
    ) -> Floats:
        _, kv_heads, head_dim = state.keys.shape
        out = np.empty_like(q)
        for sequence, cached in enumerate(step.cached):
            rows = slice(step.offsets[sequence], step.offsets[sequence + 1])
            new = rows.stop - rows.start

            # The page table says where in the cache each of the sequence's tokens lives.
            places = np.arange(cached + new)
            pages = step.pages[sequence, places // self.page_size]
            slots = pages * self.page_size + places % self.page_size
            state.keys[slots[cached:]] = k[rows].reshape(new, kv_heads, head_dim)
            state.values[slots[cached:]] = v[rows].reshape(new, kv_heads, head_dim)

            # Queries are [kv head, heads that share it, new token, head_dim].
            queries = q[rows].reshape(new, kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
            keys = state.keys[slots].transpose(1, 2, 0)[:, None]
            values = state.values[slots].transpose(1, 0, 2)[:, None]
            scores = queries @ keys * scale
            scores[..., places > places[cached:, None]] = -np.inf  # no token sees a later one
            out[rows] = (softmax(scores) @ values).transpose(2, 0, 1, 3).reshape(new, -1)
        return out

    def take(self, x: Floats, step: Step) -> Floats:
        return x[step.outputs]

    def compile(self, forward: Callable[[Step], Floats]) -> Callable[[Step], Floats]:
        pools = ThreadpoolController()  # NumPy's matrix library has threads of its own

        def run(step: Step) -> Floats:
            with pools.limit(limits=self.threads):
                return forward(step).copy()

        return run


def create(threads: int) -> Ops:
    return ReferenceOps(threads)
