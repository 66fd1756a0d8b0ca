"""One step of a model: some tokens from each of several sequences, packed end to end."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Step:
    """Prefill and decode are not told apart: a sequence brings one token or many.

    Nothing remembers a step but the cache pages that it wrote. To roll tokens back, give a
    smaller `cached` next time and they are overwritten.
    """

    tokens: Ints
    """[tokens]"""
    positions: Ints
    """[tokens] What the position encoding sees. Places in the cache follow `cached`."""
    offsets: Ints
    """[sequences + 1] Sequence i owns tokens[offsets[i]:offsets[i + 1]]."""
    cached: Ints
    """[sequences] How many earlier tokens of each sequence the cache holds."""
    pages: Ints
    """[sequences, most pages] Each sequence's cache pages in order, then padding."""
    outputs: Ints
    """[outputs] The rows whose results are wanted. There may be none."""
    embeddings: Floats | None = None
    """[tokens, width] Input for `Ops.given`, such as the hidden states of earlier layers."""
