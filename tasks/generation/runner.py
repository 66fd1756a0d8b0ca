"""Runs the scheduler's chunks on a back end."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlxcel.core import Decoder, Ops, Step
from mlxcel.core.step import Floats
from mlxcel.tasks.generation.scheduler import Chunk


@dataclass
class Runner:
    """A compiled decoder, with its cache."""

    forward: Callable[[Step], Floats]
    pages: int
    page_size: int
    page_bytes: int

    @staticmethod
    def compile(model: Decoder, ops: Ops, pages: int) -> "Runner":
        states = [ops.state(spec, pages) for spec in model.states]
        forward = ops.compile(lambda step: model.forward(ops, step, states))
        return Runner(forward, pages, ops.page_size, sum(map(ops.state_bytes, model.states)))

    def run(self, chunks: list[Chunk]) -> Floats:
        """The logits of each chunk's outputs, in order."""
        return self.forward(step_of(chunks))


def step_of(chunks: list[Chunk]) -> Step:
    tokens: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    offsets = [0]
    pages = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), np.int32)
    for row, chunk in enumerate(chunks):
        outputs += [len(tokens) + position - chunk.start for position in chunk.outputs]
        tokens += chunk.sequence.tokens[chunk.start : chunk.stop]
        positions += range(chunk.start, chunk.stop)
        offsets.append(len(tokens))
        pages[row, : len(chunk.sequence.pages)] = chunk.sequence.pages
    return Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        offsets=np.array(offsets, np.int32),
        cached=np.array([chunk.start for chunk in chunks], np.int32),
        pages=pages,
        outputs=np.array(outputs, np.int32),
    )
