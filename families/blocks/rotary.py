"""Rotary frequencies, and the ways of slowing them so that a model reads a longer context."""

import math

from mlxcel.core import Config, Rotary


def rotary_from(config: Config, head_dim: int, context: int) -> Rotary:
    # Older files have rope_theta beside rope_scaling; newer ones put it all in rope_parameters.
    scaling = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    config.require("partial_rotary_factor", 1)
    config.require("rotary_dim", head_dim)
    scaling.require("partial_rotary_factor", 1)
    theta = scaling.positive("rope_theta", config.positive("rope_theta", 10000.0))
    base = [theta ** (-i / head_dim) for i in range(0, head_dim, 2)]

    key = "rope_type" if "rope_type" in scaling else "type"
    scaling.require(key, "default", "linear", "llama3", "yarn")
    kind = scaling.get(key, str, "default")
    if kind == "default":
        return Rotary(tuple(base))
    if kind == "linear":
        return _slowed(base, scaling.positive("factor"), [1.0] * len(base))

    original = "original_max_position_embeddings"
    trained = config.count(original, scaling.count(original, context))
    if kind == "llama3":
        return _llama3(base, scaling, trained)
    return _yarn(base, theta, scaling, trained, scaling.positive("factor", context / trained))


def _slowed(base: list[float], factor: float, shares: list[float], scale: float = 1) -> Rotary:
    """Each frequency moves by its share of the way to frequency / factor."""
    mixed = zip(base, shares, strict=True)
    return Rotary(tuple(f * (1 - share) + f / factor * share for f, share in mixed), scale)


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return min(1, max(0, (x - start) / (end - start or 0.001)))


def _llama3(base: list[float], scaling: Config, trained: int) -> Rotary:
    """Pairs that turn many times in the trained context stay; those that barely turn are slowed."""
    few, many = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    shares = [1 - _ramp(trained * f / math.tau, few, many) for f in base]
    return _slowed(base, scaling.positive("factor"), shares)


def _yarn(base: list[float], theta: float, scaling: Config, trained: int, factor: float) -> Rotary:
    """The same idea, ramped over the pairs' indexes, with attention made a little sharper."""

    def pair_that_turns(times: float) -> float:
        return len(base) * math.log(trained / (times * math.tau)) / (math.log(theta) or 1e-9)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    start = pair_that_turns(scaling.positive("beta_fast", 32.0))
    end = pair_that_turns(scaling.positive("beta_slow", 1.0))
    if scaling.get("truncate", bool, True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * len(base) - 1)

    above, below = scaling.get("mscale", float, 0.0), scaling.get("mscale_all_dim", float, 0.0)
    usual = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    shares = [_ramp(index, start, end) for index in range(len(base))]
    return _slowed(base, factor, shares, scaling.positive("attention_factor", usual))
