"""Decides which tokens go into each step. It sees only integers.

There are no prefill and decode phases. Every sequence has some tokens that the cache does not
hold yet: a whole prompt, or the one just sampled. Each step spends one budget on them, oldest
sequence first.
"""

from collections import deque
from dataclasses import dataclass, field

from mlxcel.tasks.generation.pages import PagePool, page_key

STEP_TOKENS = 256
MAX_RUNNING = 64


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    wanted: int
    """The first position whose logits have not been delivered and are needed."""
    may_reuse: bool = True
    computed: int = 0
    """How many of the tokens the cache holds."""
    reused: int | None = None
    """How many it found there on first being admitted."""
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """A sequence's share of a step: tokens[start:stop]."""

    sequence: Sequence
    start: int
    stop: int
    outputs: range
    """The positions whose logits it needs."""


class Scheduler:
    """The pool must be able to hold any one sequence, so the oldest always makes progress."""

    def __init__(self, pages: int, page_size: int, step_tokens: int = STEP_TOKENS) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self.step_tokens = step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self.step_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            if not self._make_room(sequence):
                break
            start = sequence.computed
            stop = min(len(sequence.tokens), start + budget)
            chunks.append(Chunk(sequence, start, stop, range(sequence.wanted, stop)))
            budget -= stop - start
        return chunks

    def commit(self, chunk: Chunk) -> None:
        """The step has run: the chunk's tokens are in the cache."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        sequence.wanted = max(sequence.wanted, chunk.stop)
        for index in range(chunk.start // self.page_size, chunk.stop // self.page_size):
            self.pool.publish(sequence.pages[index], self._key(sequence, index))

    def _admit(self) -> bool:
        """Start the first in line, if there are pages for all the tokens that it has so far."""
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return False
        sequence = self.waiting[0]

        # A position whose logits are wanted must be computed, even if its page is cached.
        reusable = sequence.wanted // self.page_size if sequence.may_reuse else 0
        found: list[int] = []
        while len(found) < reusable:
            key = self._key(sequence, len(found))
            if (page := self.pool.find(key)) is None:
                if self._is_being_computed(len(found), key):
                    return False  # wait for it, and share it
                break
            found.append(page)

        missing = self._pages_for(sequence) - len(found)
        if missing + sum(map(self.pool.is_idle, found)) > self.pool.available:
            return False
        for page in found:
            self.pool.hold(page)
        sequence.pages = found
        sequence.computed = len(found) * self.page_size
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _is_being_computed(self, index: int, key: bytes) -> bool:
        end = (index + 1) * self.page_size
        return any(
            other.computed < end <= len(other.tokens) and self._key(other, index) == key
            for other in self.running
        )

    def _make_room(self, sequence: Sequence) -> bool:
        """When pages run out, the youngest sequence gives up its own and goes back in line. It
        keeps its tokens, and later recomputes whatever was evicted meanwhile."""
        while len(sequence.pages) < self._pages_for(sequence):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
                continue
            youngest = self.running[-1]
            self._stop(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _pages_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.page_size)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys = sequence.keys
        while len(keys) <= index:
            start = len(keys) * self.page_size
            page = sequence.tokens[start : start + self.page_size]
            keys.append(page_key(keys[-1] if keys else b"", page))
        return keys[index]
