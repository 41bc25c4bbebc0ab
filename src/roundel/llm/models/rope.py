"""Computes the frequencies of rotary position embeddings (RoPE), with their scalings."""

from math import ceil, floor, log, pi, sqrt
from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.ir import Array
from roundel.llm.settings import JsonSettings

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(NamedTuple):
    #: Radians per position, for each pair that is rotated. Any further values of a head are not.
    frequencies: tuple[float, ...]
    #: The factor of the sines and cosines.
    scale: float


def rope_settings(config: JsonSettings) -> JsonSettings:
    """Gathers the settings from the places where older and newer files keep them."""
    own = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if nested := [key for key, value in own.entries.items() if isinstance(value, dict)]:
        raise UnsupportedError(f"{own.name}: this family has no settings for {nested[0]!r:.40}")
    merged = own.with_defaults(
        {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        | {_ORIGINAL_LENGTH: config.get("max_position_embeddings")}
    )
    if config.get(_ORIGINAL_LENGTH) is None:
        return merged
    return merged.updated({_ORIGINAL_LENGTH: config.count(_ORIGINAL_LENGTH)})


def scaling_of(settings: JsonSettings) -> str:
    return settings.text("rope_type", settings.text("type", "default"))


def context_lengths(settings: JsonSettings, declared: int) -> tuple[int, int]:
    """Returns the longest context to choose by default, and the longest that may be asked for."""
    if scaling_of(settings) == "longrope":
        # A longer context takes the long factors, which change the results of short texts too.
        return min(declared, settings.count(_ORIGINAL_LENGTH)), declared
    if scaling_of(settings) == "yarn":
        stretched = settings.count(_ORIGINAL_LENGTH) * _factor(settings, declared)
        return declared, max(declared, int(stretched))
    return declared, declared


def read_rope(settings: JsonSettings, head_size: int, declared: int, context: int) -> Rope:
    """`declared` is the model's `max_position_embeddings`."""
    size = int(head_size * settings.positive("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise ModelError(
            f"{settings.name}: {size} of a head's {head_size} values are to be rotated, "
            "but rotary positions need an even number within the head"
        )
    if (base := settings.positive("rope_theta", 10_000)) <= 1:
        settings.reject("rope_theta", "above 1")
    frequencies: Array = base ** -(np.arange(0, size, 2) / size)
    scaling, scale = scaling_of(settings), 1.0
    if scaling == "linear":
        frequencies /= settings.positive("factor")
    elif scaling == "llama3":
        frequencies *= _llama3(settings, frequencies)
    elif scaling == "yarn":
        factor = _factor(settings, declared)
        frequencies *= _yarn(settings, base, size, factor)
        scale = settings.positive("attention_factor", _yarn_scale(settings, factor))
    elif scaling == "longrope":
        original, factor = settings.count(_ORIGINAL_LENGTH), _factor(settings, declared)
        key = "long_factor" if context > original else "short_factor"
        frequencies /= settings.positives(key, size // 2)
        usual = sqrt(1 + log(factor) / log(max(original, 2))) if factor > 1 else 1
        scale = settings.positive("attention_factor", usual)
    # Dynamic scaling only sets in past the model's own length, which no context exceeds.
    elif scaling not in ("default", "dynamic"):
        raise UnsupportedError(
            f"{settings.name}: the scaling {scaling!r:.40} is not supported",
            remedy="Roundel has linear, llama3, dynamic, yarn and longrope",
        )
    return Rope(tuple(frequencies.tolist()), scale)


def _factor(settings: JsonSettings, declared: int) -> float:
    return settings.positive("factor", declared / settings.count(_ORIGINAL_LENGTH))


def _llama3(settings: JsonSettings, frequencies: Array) -> Array:
    """Returns factors that slow down the pairs that turn few times in the original length."""
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high <= low:
        settings.reject("high_freq_factor", "above low_freq_factor")
    turns = settings.count(_ORIGINAL_LENGTH) * frequencies / (2 * pi)
    return np.asarray(np.interp(turns, [low, high], [1 / settings.positive("factor"), 1]))


def _yarn(settings: JsonSettings, base: float, size: int, factor: float) -> Array:
    """Returns factors as `_llama3` does, but on a ramp that is linear in the pair's index."""

    def pair_with_turns(key: str, default: int) -> float:
        turns = settings.positive(key) if settings.get(key) else default
        return size * log(settings.count(_ORIGINAL_LENGTH) / (2 * pi * turns)) / (2 * log(base))

    first, last = pair_with_turns("beta_fast", 32), pair_with_turns("beta_slow", 1)
    if settings.flag("truncate", default=True):
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
    return np.asarray(1 - slowed + slowed / factor)


def _yarn_scale(settings: JsonSettings, factor: float) -> float:
    growth = 0.1 * log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        own, common = settings.positive("mscale"), settings.positive("mscale_all_dim")
        return (1 + growth * own) / (1 + growth * common)
    return 1 + growth
