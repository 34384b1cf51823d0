"""The weights of sources, in any form that users give them, as one checked number for each source."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from gpusampler.arrays import as_vector
from gpusampler.checks import Number
from gpusampler.schedules import by_name, is_series


def weights_row(
    step: int, given: Any, names: Sequence[Any] | None, sizes: Sequence[int]
) -> tuple[Number, ...]:
    """Check the weights that hold from a step on. `names` is None if the sources have none."""
    if _are_plainly_right(given, sizes):
        return tuple(map(abs, given))  # which makes -0.0 plain
    label = f"weights at step {step}" if step else "weights"
    if len(sizes) == 1 and isinstance(given, int | float):
        given = [given]
    weights: list[Number] = as_vector(label, _in_order(label, given, names, len(sizes))).tolist()
    if len(weights) != len(sizes):
        raise ValueError(
            f"{label} must have one entry for each of the {len(sizes)} sources; found {len(weights)}"
        )
    for name, weight, size in zip(names or range(len(sizes)), weights, sizes, strict=True):
        if not 0 <= weight < float("inf"):
            raise ValueError(f"{label} must be finite and not negative; found {weight} for source {name!r}")
        if weight and not size:
            raise ValueError(f"{label} must be 0 for source {name!r}, which is empty; found {weight}")
    if not any(weights):
        raise ValueError(f"{label} must have a positive entry; found only zeros")
    return tuple(weight + 0 for weight in weights)


def _are_plainly_right(given: Any, sizes: Sequence[int]) -> bool:
    """Return whether they are a list that needs no conversion, as each row of a state's history is."""
    if type(given) is not list or len(given) != len(sizes) or set(map(type, given)) not in ({float}, {int}):
        return False
    return min(given) >= 0 and 0 < sum(given) < 2**63 and all(sizes)  # a NaN shows in the sum


def _in_order(label: str, given: Any, names: Sequence[Any] | None, count: int) -> Any:
    """Return weights that have names as a list in the sources' order, and others as they are."""
    named = by_name(label, given, names or ())
    if named is None:
        return given
    keys = range(count) if names is None else names
    strangers = named.keys() ^ set(keys)
    # A Series has an index whether meant or not: a sorted table's columns keep their old row numbers.
    if is_series(given) and (names is None or (strangers and isinstance(names, range))):
        warnings.warn(
            f"{label} are named {list(named)[:5]}, but the sources have no names, so they are matched by "
            "position; give the sources as a dict, or the weights as a list",
            stacklevel=2,
        )
        return list(named.values())
    if strangers:
        raise ValueError(
            f"{label} must have exactly the sources as keys; they differ in {sorted(strangers, key=str)[:5]}"
        )
    return [named[key] for key in keys]
