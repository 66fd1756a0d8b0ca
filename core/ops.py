"""The operations that a family is written in, and that each back end implements.

Activations are packed as [tokens, width]. Tensors, weights and state belong to the back end, and
a family only passes them from one operation to the next. It cannot see their values or how many
tokens there are, so a back end may record a forward pass once and replay it for every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from mlxcel.core.step import Floats, Step
from mlxcel.core.weights import Weight

Tensor: TypeAlias = Any
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
State: TypeAlias = Any

Activation: TypeAlias = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Rotary:
    """In a head of 2n values, the pair (i, i + n) turns by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class PagedKV:
    """The state of one attention layer: a key and a value for each head and token."""

    heads: int
    head_dim: int


@dataclass(frozen=True)
class Storage:
    """How a back end would hold a weight."""

    dtype: str
    nbytes: int


class Packer(Protocol):
    """Where a family sends its weights. One packer may wrap another to change them on the way."""

    def pack(self, *weights: Weight, biases: Sequence[Weight | None] = ()) -> Matrix:
        """Fuse [outputs, inputs] matrices that read the same input. Their types may differ.

        `biases` is empty, or has an entry for each matrix.
        """

    def vector(self, weight: Weight) -> Vector:
        """Load a one-dimensional weight."""


class Ops(Packer, Protocol):
    """A back end. One instance serves one model."""

    @property
    def page_size(self) -> int:
        """Tokens in a page of the cache."""

    @property
    def description(self) -> str:
        """What it runs on, in a few words for the user."""

    def storage(self, weight: Weight) -> Storage:
        """What packing this weight would take, found without reading it."""

    def state_bytes(self, spec: PagedKV) -> int:
        """The memory that one page of this state takes."""

    def state(self, spec: PagedKV, pages: int) -> State:
        """Make a layer's cache."""

    def embed(self, table: Matrix, step: Step) -> Tensor:
        """The table's row for each of the step's tokens. The table is a single packed weight."""

    def given(self, step: Step, width: int) -> Tensor:
        """The step's own `embeddings`."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        act: Activation | None = None,
        gated: bool = False,
        add: Tensor | None = None,
    ) -> Tensor:
        """act(x @ matrix.T + bias) + add.

        With `gated`, the matrix was packed from two of one shape: act(first) * second + add.
        """

    def split(self, x: Tensor, *widths: int) -> Sequence[Tensor]:
        """Cut the columns into consecutive runs."""

    def norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        """RMS normalization of each run of len(weight) columns: a whole row, or each head."""

    def rope(self, x: Tensor, rotary: Rotary, step: Step) -> Tensor:
        """Rotate each head by its token's position."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, step: Step, state: State, *, scale: float
    ) -> Tensor:
        """Add k and v to the cache, then attend causally within each sequence.

        Consecutive query heads share a KV head.
        """

    def take(self, x: Tensor, step: Step) -> Tensor:
        """Keep the rows in the step's `outputs`."""

    def compile(self, forward: Callable[[Step], Tensor]) -> Callable[[Step], Floats]:
        """Make `forward` runnable. The operations above work only inside such a function.

        It may be called just once, with a stand-in for the step. Each result is a new array.
        """


class Decoder(Protocol):
    """What a family of the chat task builds: a model that predicts the next token."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def width(self) -> int:
        """Of the hidden states."""

    @property
    def context_length(self) -> int: ...

    @property
    def states(self) -> Sequence[PagedKV]:
        """What each layer remembers."""

    def forward(self, ops: Ops, step: Step, states: Sequence[State]) -> Tensor:
        """The logits of the step's outputs: [outputs, vocab_size]."""
