"""The saved state: plain values under fixed keys, and the checks on loading one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpusampler import checks
from gpusampler.runtime.cursor import Place
from gpusampler.streams import base

VERSION = 1


def write(kind: str, config: Mapping[str, Any], place: Place, length: int, steered: bool) -> dict[str, Any]:
    return {
        "version": VERSION,
        "stream": base.VERSION,
        "sampler": kind,
        **config,
        **place._asdict(),
        "finished": place.position == length,
        "epochs_set": steered,
    }


def field(state: Mapping[str, Any], key: str) -> Any:
    if key not in state:
        raise ValueError(f"state must come from a sampler's state_dict(); it has no key {key!r}")
    return state[key]


def check_origin(state: Any, kind: str) -> None:
    """Refuse what is no state, is from a later release, or is from another kind of sampler."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(); found {type(state).__name__}")
    for key, known in (("version", VERSION), ("stream", base.VERSION)):
        if (found := checks.integer(f"state[{key!r}]", field(state, key), 1)) > known:
            raise ValueError(f"state has {key} {found}, but this gpusampler reads up to {known}; upgrade it")
    if differences(state, {"sampler": kind}):
        raise ValueError(f"state must come from a {kind} sampler; found one from {state['sampler']!r}")


def differences(state: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    found = {key: field(state, key) for key in config}
    return [
        f"{key} is {found[key]!r} in the state and {own!r} here"
        for key, own in config.items()
        if not isinstance(found[key], int | float | str) or found[key] != own
    ]


def check_config(state: Mapping[str, Any], config: Mapping[str, Any], advice: str = "") -> None:
    """Refuse a state whose configuration differs, and show both sides."""
    if different := differences(state, config):
        found = "; ".join(different) + advice
        if any(each.startswith("data ") for each in different):
            found += ". Each array has a digest in data, in order of name; reuse the values of that run"
        raise ValueError(f"state is from other data or another configuration: {found}")


def read_place(state: Mapping[str, Any], length: int, last_epoch: int) -> tuple[Place, bool]:
    place = Place(
        checks.integer("state['seed']", field(state, "seed"), 0, 2**64 - 1),
        checks.integer("state['epoch']", field(state, "epoch"), 0, last_epoch),
        checks.integer("state['position']", field(state, "position"), 0, length),
    )
    finished = checks.flag("state['finished']", field(state, "finished"))
    if finished != (place.position == length):
        raise ValueError(
            f"state is inconsistent: finished is {finished} at position {place.position} of {length}"
        )
    return place, checks.flag("state['epochs_set']", field(state, "epochs_set"))
