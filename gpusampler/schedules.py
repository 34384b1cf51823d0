"""Schedules: difficulty as a function of the step, in exact arithmetic."""

from __future__ import annotations

import bisect
import copy
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeGuard

from gpusampler import checks
from gpusampler.checks import Number
from gpusampler.misuse import ReadOnce

MAX_STEP = 2**62
MAX_CHANGES = 1_000_000
_MAX_DEGREE_TERM = 1000

Change = tuple[int, tuple[Number, ...]]
"""A step, and what holds from it on: a curriculum's difficulties, or a mixture's weights."""


def exact(value: Number) -> Fraction:
    """Return the number that was written: 0.1 is a tenth, not the double nearest to it."""
    return Fraction(value if isinstance(value, int) else repr(value))


def by_name(name: str, value: Any, keys: Iterable[Any] = ()) -> dict[Any, Any] | None:
    """Return the entries of a dict or a pandas Series, and None for what has no names.

    A Series indexed 0, 1, 2... is a list that happens to be held in pandas, unless those numbers are the
    `keys` that it is to be matched to.
    """
    if isinstance(value, Mapping):
        return dict(value)
    if not is_series(value):
        return None
    numbers = range(len(value))
    if isinstance(value, _NumberedRow) or list(value.index) == list(numbers):
        return dict(enumerate(value)) if set(keys) in (set(numbers), set(map(str, numbers))) else None
    if not value.index.is_unique:
        raise ValueError(
            f"{name} must have each name once; found {value.index[value.index.duplicated()][0]!r} again"
        )
    return dict(value.items())


def is_series(value: Any) -> bool:
    """Return whether it is a pandas Series, or a schedule's row that was given as one."""
    return isinstance(value, _SeriesRow | _NumberedRow) or (_is_pandas(value) and value.ndim == 1)


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


class _SeriesRow(UserDict[Any, Number]):
    """A row that was given as a Series. Unlike a dict, it may serve sources that have no names."""


class _NumberedRow(tuple[Number, ...]):
    """A row that was given as a Series indexed 0, 1, 2..."""


class Schedule(ReadOnce, ABC):
    """A schedule that is known in advance. Any other callable is a feedback schedule."""

    @abstractmethod
    def __call__(self, step: int) -> Any: ...

    @abstractmethod
    def _changes(self) -> Iterator[tuple[int, Any]]:
        """Yield (step, difficulty) for step 0 and for each step at which the difficulty changes."""

    @abstractmethod
    def _identity(self) -> str:
        """Return the short text that stands for this schedule in a saved state."""


def is_fixed(schedule: object) -> TypeGuard[Schedule]:
    """Return whether a schedule's table of changes is what calling it gives.

    A subclass that overrides `__call__` alone is just another callable, and so a feedback schedule.
    """
    caller = next((kind for kind in type(schedule).__mro__ if "__call__" in vars(kind)), object)
    return isinstance(schedule, Schedule) and "_changes" in vars(caller)


class Root(Schedule):
    """`start + (end - start) * (step / steps) ** (1 / degree)`, and `end` from step `steps` on.

    The difficulty moves in whole `increment`s from `start`, rounded toward `start`. The default
    increment is a hundredth of the range; if both ends are ints, it is an int of at least 1.
    """

    def __init__(
        self, start: Number, end: Number, steps: int, *, degree: Number = 2, increment: Number | None = None
    ) -> None:
        start, end = checks.number("start", start), checks.number("end", end)
        self._steps = checks.integer("steps", steps, 1, MAX_STEP)
        self._start, self._end = exact(start), exact(end)
        self._degree = _degree(degree)
        self._whole = isinstance(start, int) and isinstance(end, int)
        self._rounded_default = self._whole and increment is None
        span = abs(self._end - self._start)
        if increment is None:
            self._increment = Fraction(max(1, span // 100)) if self._whole or not span else span / 100
        else:
            self._increment = exact(checks.positive("increment", increment))
            self._whole = self._whole and self._increment.denominator == 1
        # Level k is reached once (k / levels) ** degree <= step / steps, that is once
        # k ** p * self._rise <= step ** q * self._run, where degree = p / q.
        p, q = self._degree.as_integer_ratio()
        levels = span / self._increment
        self._rise = levels.denominator**p * self._steps**q
        self._run = levels.numerator**p
        if (changes := min(math.ceil(levels), self._steps)) > MAX_CHANGES:
            raise ValueError(
                f"increment must leave at most {MAX_CHANGES:,} changes of difficulty; "
                f"found {increment}, which gives {changes:,}"
            )

    def __call__(self, step: int) -> Number:
        step = checks.integer("step", step, 0)
        return self._number(self._end) if step >= self._steps else self._value(self._level(step))

    def _level(self, step: int) -> int:
        p, q = self._degree.as_integer_ratio()
        return _root(step**q * self._run // self._rise, p)

    def _value(self, level: int) -> Number:
        moved = level * self._increment
        return self._number(self._start + moved if self._end >= self._start else self._start - moved)

    def _number(self, value: Fraction) -> Number:
        return int(value) if self._whole else float(value)

    def _changes(self) -> Iterator[tuple[int, Number]]:
        p, q = self._degree.as_integer_ratio()
        step = 0
        while step < self._steps and self._run:
            level = self._level(step)
            yield step, self._value(level)
            step = _root(((level + 1) ** p * self._rise - 1) // self._run, q) + 1
        yield (self._steps if self._run else 0), self._number(self._end)

    def _identity(self) -> str:
        degree = "" if self._degree == 1 else f", degree={_text(self._degree)}"
        ends = f"{_text(self._start)}, {_text(self._end)}"
        name = "Root" if degree else "Linear"
        return f"{name}({ends}, {self._steps}{degree}, increment={_text(self._increment)})"

    def __repr__(self) -> str:
        return self._identity()


class Linear(Root):
    """A straight ramp from `start` at step 0 to `end` at step `steps`. See `Root` for `increment`."""

    def __init__(self, start: Number, end: Number, steps: int, *, increment: Number | None = None) -> None:
        super().__init__(start, end, steps, degree=1, increment=increment)


class Discrete(Schedule):
    """`difficulties[i]` while `step < until[i]`, and then the last one.

    `until` rises, and has one entry fewer than `difficulties`, or as many. For a blend, each
    difficulty is a list of weights, or a dict or a Series of them by name; a DataFrame gives its rows.
    """

    def __init__(self, difficulties: Iterable[Any], until: Iterable[int]) -> None:
        values = [_entry(f"difficulties[{i}]", each) for i, each in _items("difficulties", difficulties)]
        ends = [checks.integer(f"until[{i}]", each, 1, MAX_STEP) for i, each in _items("until", until)]
        if not values:
            raise ValueError("difficulties must not be empty")
        if len(ends) not in (len(values) - 1, len(values)):
            raise ValueError(
                f"until must have {len(values) - 1} or {len(values)} entries for {len(values)} "
                f"difficulties; found {len(ends)}"
            )
        for i, (earlier, later) in enumerate(itertools.pairwise(ends), 1):
            if later <= earlier:
                raise ValueError(f"until must rise; found until[{i}] = {later} after {earlier}")
        kept = [i for i, value in enumerate(values) if i == 0 or value != values[i - 1]]
        if len(kept) > MAX_CHANGES:
            raise ValueError(f"difficulties must change at most {MAX_CHANGES:,} times; found {len(kept):,}")
        self._values = [values[i] for i in kept]
        self._starts = [ends[i - 1] if i else 0 for i in kept]

    @classmethod
    def from_function(cls, fn: Callable[[int], Any], steps: int) -> Discrete:
        """Tabulate `fn` now, for steps 0 to `steps`. From there on the difficulty is `fn(steps)`."""
        if not callable(fn):
            raise TypeError(f"fn must be callable; found {type(fn).__name__}")
        values: list[Any] = []
        starts: list[int] = []
        for step in range(checks.integer("steps", steps, 1, 10**9) + 1):
            value = _entry(f"fn({step})", fn(step))
            if not values or value != values[-1]:
                values.append(value)
                starts.append(step)
                if len(values) > MAX_CHANGES:
                    raise ValueError(f"fn must change at most {MAX_CHANGES:,} times; round its results")
        return cls(values, starts[1:])

    @classmethod
    def _constant(cls, value: Any) -> Discrete:
        """Return a schedule that always gives `value`, which its user checks."""
        schedule = cls([0], [])
        schedule._values = [value]
        return schedule

    def __call__(self, step: int) -> Any:
        value = self._values[bisect.bisect_right(self._starts, checks.integer("step", step, 0)) - 1]
        return list(value) if isinstance(value, tuple) else copy.copy(value)

    def _changes(self) -> Iterator[tuple[int, Any]]:
        return zip(self._starts, self._values, strict=True)

    def _identity(self) -> str:
        return abridged(repr(self))

    def __repr__(self) -> str:
        return f"Discrete({_text(tuple(self._values))}, {self._starts[1:]})"


def abridged(text: str, limit: int = 80) -> str:
    """Return `text`, or if it is long its beginning and a hash of the whole."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - 20]}...#{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _items(name: str, values: Any) -> Iterator[tuple[int, Any]]:
    if _is_pandas(values) and values.ndim == 2:
        return enumerate(row for _, row in values.iterrows())
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list; found {type(values).__name__}")
    return enumerate(values)


def _entry(name: str, value: Any) -> Number | tuple[Number, ...] | Mapping[Any, Number]:
    if (named := by_name(name, value)) is not None:
        row = {key: checks.number(f"{name}[{key!r}]", each) for key, each in named.items()}
        return _SeriesRow(row) if is_series(value) else row
    kind = _NumberedRow if is_series(value) else tuple
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return kind(checks.number(f"{name}[{i}]", each) for i, each in enumerate(value))
    return checks.number(name, value, finite=False)


def _degree(value: Number) -> Fraction:
    found = checks.positive("degree", value)
    degree = Fraction(found).limit_denominator(_MAX_DEGREE_TERM)
    if degree.numerator > _MAX_DEGREE_TERM or float(degree) != found:
        raise ValueError(
            f"degree must be a ratio of ints up to {_MAX_DEGREE_TERM}, such as 1.5; found {found}"
        )
    return degree


def _root(x: int, degree: int) -> int:
    """Return the largest r with r ** degree <= x, by Newton's method."""
    if degree == 1 or x == 0:
        return x
    root = 1 << -(-x.bit_length() // degree)
    while (better := ((degree - 1) * root + x // root ** (degree - 1)) // degree) < root:
        root = better
    return root


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    return str(int(value)) if abs(value) < 1e21 and value == int(value) else repr(float(value))
