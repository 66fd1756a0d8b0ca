"""The parts of a transformer decoder, in the operations of `Ops`."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlxcel.core import Activation, Matrix, Ops, PagedKV, Rotary, State, Step, Tensor, Vector


@dataclass(frozen=True)
class Norm:
    weight: Vector
    eps: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.eps)


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Lets each token gather from the tokens before it. Query heads may share KV heads."""

    norm: Norm
    qkv: Matrix
    out: Matrix
    heads: int
    cache: PagedKV
    rotary: Rotary
    head_norms: Sequence[Norm] = ()
    """For each query head and for each key head, or none."""

    def __call__(self, ops: Ops, x: Tensor, step: Step, state: State) -> Tensor:
        head_dim = self.cache.head_dim
        q_width, kv_width = self.heads * head_dim, self.cache.heads * head_dim
        q, k, v = ops.split(ops.linear(self.norm(ops, x), self.qkv), q_width, kv_width, kv_width)
        if self.head_norms:
            q_norm, k_norm = self.head_norms
            q, k = q_norm(ops, q), k_norm(ops, k)
        q, k = ops.rope(q, self.rotary, step), ops.rope(k, self.rotary, step)
        gathered = ops.attend(q, k, v, step, state, scale=head_dim**-0.5)
        return ops.linear(gathered, self.out, add=x)


@dataclass(frozen=True, kw_only=True)
class GatedMlp:
    """Transforms each token by itself: x + down(act(gate(x)) * up(x))."""

    norm: Norm
    gate_up: Matrix
    down: Matrix
    act: Activation

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        hidden = ops.linear(self.norm(ops, x), self.gate_up, act=self.act, gated=True)
        return ops.linear(hidden, self.down, add=x)


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """A `Decoder`: embeddings, layers that each add to the hidden state, and an output head."""

    vocab_size: int
    width: int
    context_length: int
    embeddings: Matrix
    layers: Sequence[tuple[Attention, GatedMlp]]
    norm: Norm
    head: Matrix

    @property
    def states(self) -> Sequence[PagedKV]:
        return [attention.cache for attention, _ in self.layers]

    def forward(self, ops: Ops, step: Step, states: Sequence[State]) -> Tensor:
        x = ops.embed(self.embeddings, step)
        x = self.run_layers(ops, x, step, states, range(len(self.layers)))
        return self.logits(ops, x, step)

    def run_layers(
        self, ops: Ops, x: Tensor, step: Step, states: Sequence[State], layers: range
    ) -> Tensor:
        for index in layers:
            attention, mlp = self.layers[index]
            x = mlp(ops, attention(ops, x, step, states[index]))
        return x

    def logits(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        # The head is the largest matrix, and most of a prompt's tokens need no prediction.
        return ops.linear(self.norm(ops, ops.take(x, step)), self.head)
