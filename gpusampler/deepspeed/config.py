"""DeepSpeed's `data_efficiency` config, checked. Each error names the full path of its key."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import itertools
import json
import os
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpusampler import checks
from gpusampler.checks import Number

_SECTION = "data_efficiency"
_SECTION_KEYS = ("enabled", "seed", "data_sampling", "data_routing")
_SCHEDULE_TYPES = ("fixed_linear", "fixed_root", "fixed_discrete", "custom")
_LARGEST_NUMBER = 2**64  # metric values fit 64 bits
_LARGEST_FILE = 2**26
_REQUIRED: Any = object()


class Section:
    """A dict of the config, and its path. Keys that are never asked for are ignored, as in DeepSpeed."""

    def __init__(self, path: str, entries: Any) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"{path} must be a dict; found {reprlib.repr(entries)}")
        self.path = path
        self.entries = entries

    def name(self, key: str) -> str:
        return f"{self.path}.{key}"

    def get(self, key: str, expected: str, default: Any = _REQUIRED) -> Any:
        if key in self.entries:
            return self.entries[key]
        near = difflib.get_close_matches(key, [k for k in self.entries if isinstance(k, str)], 1, 0.85)
        hint = f" (is {near[0]!r} a misspelling?)" if near else ""
        if default is _REQUIRED:
            raise ValueError(f"{self.name(key)} must be {expected}; it is missing{hint}")
        if near:
            warnings.warn(f"{self.name(key)} is missing, so it is {default!r}{hint}", stacklevel=2)
        return default

    def section(self, key: str, default: Any = _REQUIRED) -> Section:
        return Section(self.name(key), self.get(key, "a dict", default))

    def integer(self, key: str, low: int, high: int, default: int) -> int:
        return checks.integer(self.name(key), self.get(key, "an int", default), low, high)

    def number(self, key: str) -> Number:
        return _number(self.name(key), self.get(key, "a number"))

    def positive(self, key: str) -> Number:
        return checks.positive(self.name(key), _number(self.name(key), self.get(key, "a number above 0")))

    def numbers(self, key: str) -> list[Number]:
        values = self.get(key, "a list of numbers")
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise TypeError(f"{self.name(key)} must be a list of numbers; found {reprlib.repr(values)}")
        return [_number(f"{self.name(key)}[{i}]", value) for i, value in enumerate(values)]

    def choice(self, key: str, allowed: tuple[str, ...], default: Any = _REQUIRED) -> str:
        expected = f"one of {', '.join(map(repr, allowed))}"
        value = self.get(key, expected, default)
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"{self.name(key)} must be {expected}; found {reprlib.repr(value)}")
        return value

    def file(self, key: str) -> str:
        value = self.get(key, "the path of a .bin/.idx pair")
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{self.name(key)} must be a path; found {reprlib.repr(value)}")
        return os.fsdecode(value)


@dataclass(frozen=True)
class MetricConfig:
    """`by` is "value" or "percentile", or None for a `single_cluster` metric, which filters nothing."""

    name: str
    section: Section
    by: str | None
    schedule: dict[str, Any]


@dataclass(frozen=True)
class Config:
    """With the curriculum disabled there are no `metrics`. `document` is all that was given."""

    seed: int
    num_epochs: int
    metrics: list[MetricConfig]
    document: Mapping[str, Any]


def load_config(path_or_dict: Any) -> Config:
    """Check a whole DeepSpeed config or its `data_efficiency` section, given as a dict or a JSON file.

    No index file is opened. `DeepSpeedDataSampler` accepts the result as its config.
    """
    if isinstance(path_or_dict, Config):
        return path_or_dict
    document = _read(Path(path_or_dict)) if isinstance(path_or_dict, str | os.PathLike) else path_or_dict
    top = Section(_SECTION, document)
    if _SECTION in document:
        top = Section(_SECTION, document[_SECTION])
    elif document and not any(key in document for key in _SECTION_KEYS):
        raise ValueError(
            f"the config must have the key {_SECTION!r}, or be that section; "
            f"found the keys {reprlib.repr(list(document))}"
        )
    sampling = top.section("data_sampling", {})
    curriculum = sampling.section("curriculum_learning", {})
    metrics = []
    # The engine, too, looks only at this one of the three "enabled" keys.
    if checks.flag(curriculum.name("enabled"), curriculum.get("enabled", "true or false", False)):
        each = curriculum.section("curriculum_metrics")
        metrics = [_metric(each, name) for name in each.entries]
    elif "curriculum_metrics" in curriculum.entries and "enabled" not in curriculum.entries:
        warnings.warn(f"{curriculum.name('enabled')} is not set, so the sampler only shuffles", stacklevel=2)
    seed = top.integer("seed", 0, 2**64 - 1, 1234)
    return Config(seed, sampling.integer("num_epochs", 1, 2**61, 1000), metrics, document)


def read_schedule(metric: Section) -> dict[str, Any]:
    """Return a checked copy of the keys that define a metric's schedule."""
    least, most = metric.number("min_difficulty"), metric.number("max_difficulty")
    if least > most:
        raise ValueError(
            f"{metric.name('min_difficulty')} must be at most max_difficulty, {most}; found {least}"
        )
    kind = metric.choice("schedule_type", _SCHEDULE_TYPES)
    schedule: dict[str, Any] = {"min_difficulty": least, "max_difficulty": most, "schedule_type": kind}
    if kind == "fixed_discrete":
        schedule["schedule_config"] = _discrete(metric.section("schedule_config"))
    elif kind != "custom":
        ramp = metric.section("schedule_config")
        keys = ["total_curriculum_step", "difficulty_step", *(["root_degree"] * (kind == "fixed_root"))]
        schedule["schedule_config"] = {key: ramp.positive(key) for key in keys}
    return schedule


def _discrete(section: Section) -> dict[str, list[Number]]:
    difficulties, steps = section.numbers("difficulty"), section.numbers("max_step")
    if not difficulties:
        raise ValueError(f"{section.name('difficulty')} must not be empty")
    if len(steps) != len(difficulties) - 1:
        raise ValueError(
            f"{section.name('max_step')} must have one entry fewer than difficulty, "
            f"so {len(difficulties) - 1}; found {len(steps)}"
        )
    for earlier, later in itertools.pairwise(steps):
        if later < earlier:
            raise ValueError(f"{section.name('max_step')} must not fall; found {later} after {earlier}")
    return {"difficulty": difficulties, "max_step": steps}


def _metric(metrics: Section, name: Any) -> MetricConfig:
    if not isinstance(name, str):
        raise TypeError(f"the keys of {metrics.path} must be strings; found {reprlib.repr(name)}")
    section = metrics.section(name)
    filters = section.choice("clustering_type", ("schedule_based", "single_cluster")) == "schedule_based"
    by = section.choice("difficulty_type", ("value", "percentile"), _REQUIRED if filters else "value")
    schedule = read_schedule(section)
    if filters:
        section.file("index_to_sample_path")
        if by == "value":
            section.file("index_to_metric_path")
        else:
            section.positive("max_difficulty")
    return MetricConfig(name, section, by if filters else None, schedule)


def _number(name: str, value: Any) -> Number:
    number = checks.number(name, value)
    if abs(number) > _LARGEST_NUMBER:
        raise ValueError(f"{name} must be from -2^64 to 2^64; found {reprlib.repr(number)}")
    return number


def _read(path: Path) -> Any:
    """Parse JSON or, if its parser is installed, the looser Hjson that DeepSpeed reads."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise FileNotFoundError(f"{path}: no such file") from None
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{path}: a config must take at most {_LARGEST_FILE >> 20} MiB")
    try:
        text = data.decode("utf-8-sig")
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            return _hjson(text, error)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not a JSON config: {error}") from None


def _hjson(text: str, json_error: ValueError) -> Any:
    if importlib.util.find_spec("hjson") is None:
        raise json_error
    try:
        document = importlib.import_module("hjson").loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, LookupError, ArithmeticError):  # it lets the last two out on some damaged text
        raise json_error from None
    if not document or not isinstance(document, dict):  # nearly any text is some Hjson string
        raise json_error
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r} appears twice in one dict")
        entries[key] = value
    return entries
