import enum
from collections.abc import Sequence

from mlxcel.core.step import Floats, Ints
from mlxcel.core.weights import Bytes

PAGE_TOKENS: int
MAX_HEAD_DIM: int
MAX_THREADS: int

def instruction_sets() -> list[str]: ...

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2

class Arena: ...

class Matrix:
    rows: int
    columns: int
    def __init__(
        self, arena: Arena, type: str, rows: int, columns: int, group: int, bias: Sequence[float], /
    ) -> None: ...
    @staticmethod
    def size_of(type: str, rows: int, columns: int, group: int, /) -> int: ...
    def write(self, first_row: int, rows: Bytes, threads: int, /) -> None: ...

class KvCache:
    heads: int
    head_dim: int
    def __init__(self, pages: int, heads: int, head_dim: int, /) -> None: ...

class View:
    def __init__(
        self, buffer: int, stride: int, start: int, width: int, per_output: bool, /
    ) -> None: ...

class Program:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def embed(self, table: Matrix, out: View, /) -> None: ...
    def given(self, out: View, /) -> None: ...
    def linear(
        self,
        parts: Sequence[Matrix],
        activation: Activation,
        gated: bool,
        x: View,
        add: View | None,
        out: View,
    ) -> None: ...
    def rms_norm(self, weight: Sequence[float], eps: float, x: View, out: View, /) -> None: ...
    def rope(self, frequencies: Sequence[float], scale: float, x: View, out: View, /) -> None: ...
    def attend(
        self, cache: KvCache, scale: float, q: View, k: View, v: View, out: View, /
    ) -> None: ...
    def take(self, x: View, out: View, /) -> None: ...
    def run(
        self,
        tokens: Ints,
        positions: Ints,
        offsets: Ints,
        cached: Ints,
        pages: Ints,
        outputs: Ints,
        embeddings: Floats | None,
        result: Floats,
    ) -> None: ...
