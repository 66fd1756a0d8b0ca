"""Teacher-forced logits of a seeded checkpoint, through chunked prefill and decode."""

import numpy as np
import pytest

from mlxcel.tasks import load
from tests.support.driving import teacher_forced

# The largest error in any logit. The cpu back end keeps its KV cache in half precision.
SEEDED_TOLERANCE = {"reference": 2e-4, "cpu": 2e-2}
TOKENS = np.random.default_rng(0).integers(0, 256, 200).tolist()

backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def error_of(path, backend, expected):
    return np.abs(teacher_forced(load(path, backend=backend), TOKENS, 150, 64) - expected).max()
