"""The analyzers' parallel lists of arguments, checked and turned into a job."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpusampler.analysis import Total
from gpusampler.analysis.job import Job
from gpusampler.formats.folder import check_names

Function = Callable[..., Any]

_PER_SAMPLE = "single_value_per_sample"
_TOTAL = "accumulate_value_over_samples"
_HOOKS = ("custom_map_init", "custom_map_update", "custom_map_finalize", "custom_reduce")


def no_function(batch: Any) -> Any:
    """Stand in for a metric function that was not given. A job that only reduces needs none."""
    raise ValueError("metric_functions has no function for it")


def make_job(analyzer: Any, only: str | None = None, **changes: Any) -> Job:
    """Return the job that an analyzer's attributes describe, or its part for the metric `only`."""
    if not isinstance(analyzer.save_path, str | os.PathLike):
        raise TypeError(f"save_path must be the path of a folder; found {analyzer.save_path!r:.60}")
    names = _names(analyzer.metric_names)
    functions = _list("metric_functions", analyzer.metric_functions, len(names), no_function)
    types = _list("metric_types", analyzer.metric_types, len(names), None)
    for hook in _HOOKS:
        if (value := getattr(analyzer, hook, None)) is not None and not callable(value):
            raise TypeError(f"{hook} must be a function or None; found {type(value).__name__}")
    all_custom = all(getattr(analyzer, hook, None) for hook in _HOOKS)  # Then types are the hooks' affair.
    metrics = {}
    for i, (name, fn, kind) in enumerate(zip(names, functions, types, strict=True)):
        if kind not in (_PER_SAMPLE, _TOTAL) and not all_custom:
            raise ValueError(f"metric_types[{i}] must be {_PER_SAMPLE!r} or {_TOTAL!r}; found {kind!r:.60}")
        if fn is not None and not callable(fn):
            raise TypeError(f"metric_functions[{i}] must be a function; found {type(fn).__name__}")
        if only in (None, name):
            fn = no_function if fn is None else fn
            metrics[name] = Total(fn) if kind == _TOTAL else fn
    keys = ("batch_size", "collate_fn", "sample_indices", "index_key", "verify")
    return Job(analyzer.dataset, metrics, **({key: getattr(analyzer, key) for key in keys} | changes))


def numpy_dtypes(metric_dtypes: Sequence[Any], count: int) -> list[np.dtype[Any]]:
    """Return the declared dtypes, of NumPy or torch, as NumPy's; int64 if there are none."""
    dtypes = []
    for i, declared in enumerate(_list("metric_dtypes", metric_dtypes, count, np.int64)):
        try:
            named = str(declared).removeprefix("torch.").replace("bfloat16", "float32")
            dtypes.append(np.dtype(named if isinstance(declared, torch.dtype) else declared))
            if dtypes[-1].kind not in "biuf":
                raise TypeError
        except TypeError:
            raise TypeError(
                f"metric_dtypes[{i}] must be a NumPy or torch dtype of real numbers; found {declared!r:.60}"
            ) from None
    return dtypes


def _names(metric_names: Any) -> list[str]:
    names = _list("metric_names", metric_names, None, None)
    if not names:
        raise ValueError("metric_names must have at least 1 entry; found none")
    for i, name in enumerate(names):
        if not isinstance(name, str):
            raise TypeError(f"metric_names[{i}] must be a str; found {name!r:.60}")
        # The names cannot be escaped, since the user's config spells out the paths that they give.
        if name in ("", ".", "..") or set(name) & set("/\\\0"):
            raise ValueError(
                f"metric_names[{i}] must be the name of a folder, not a path; found {name!r:.60}"
            )
        if name in names[:i]:
            raise ValueError(f"metric_names must all differ; found {name!r} twice")
    check_names(names)
    return names


def _list(argument: str, value: Any, count: int | None, default: Any) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise TypeError(f"{argument} must be a list; found {value!r:.60}")
    if count is None or len(value) == count:
        return list(value)
    if not value and default is not None:
        return [default] * count
    raise ValueError(f"{argument} must have one entry for each of {count} metric_names; found {len(value)}")
