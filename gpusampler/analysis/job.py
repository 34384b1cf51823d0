"""What to analyse: the arguments of `analyze`, checked."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from gpusampler import checks
from gpusampler.analysis import digests
from gpusampler.analysis.totals import Total
from gpusampler.arrays import as_vector


class _DefaultKey(str):
    """The type of the default `index_key`, so that it can be told from an `"index"` that a caller passed."""


DEFAULT_INDEX_KEY: str = _DefaultKey("index")


@dataclass(eq=False, repr=False)
class Job:
    """A dataset, the metrics to compute on it, and how to go about it. See `analyze` for the fields."""

    dataset: Any
    metrics: Mapping[str, Callable[[Any], Any] | Total]
    batch_size: int
    num_workers: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None
    sample_indices: Any = None
    index_key: str | None = DEFAULT_INDEX_KEY
    device: Any = None
    progress: bool = False
    verify: bool = True

    def __post_init__(self) -> None:
        self.samples = _length(self.dataset)
        _check_metrics(self.metrics)
        self.functions = {name: fn.fn if isinstance(fn, Total) else fn for name, fn in self.metrics.items()}
        self.kinds = {
            name: "total" if isinstance(fn, Total) else "per_sample" for name, fn in self.metrics.items()
        }
        self.batch_size = checks.integer("batch_size", self.batch_size, 1)
        self.num_workers = checks.integer("num_workers", self.num_workers, 0)
        self.progress = checks.flag("progress", self.progress)
        self.verify = checks.flag("verify", self.verify)
        self.device = None if self.device is None else _device(self.device)
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise TypeError(f"collate_fn must be a function or None; found {type(self.collate_fn).__name__}")
        if self.index_key is not None and not isinstance(self.index_key, str):
            raise TypeError(f"index_key must be a str or None; found {self.index_key!r:.60}")
        self.chose_index_key = not isinstance(self.index_key, _DefaultKey)
        self.sample_indices_digest = None
        if "per_sample" not in self.kinds.values():  # Totals belong to no sample, so they need no ids.
            self.index_key = self.sample_indices = None
        elif self.sample_indices is not None:
            self.sample_indices = _sample_indices(self.sample_indices, self.samples)
            self.sample_indices_digest = digests.of_array(self.sample_indices)

    def warn_if_resized(self) -> None:
        """Warn if the dataset's length is no longer what it was when the job began."""
        if len(self.dataset) != self.samples:
            warnings.warn(
                f"the dataset had {self.samples} samples when the analysis began, and now has "
                f"{len(self.dataset)}. The results are for the positions 0 to {self.samples - 1}",
                stacklevel=1,
            )


def _length(dataset: Any) -> int:
    kind = type(dataset)
    if (
        isinstance(dataset, IterableDataset | str | bytes)
        or not hasattr(kind, "__len__")
        or not hasattr(kind, "__getitem__")
    ):
        raise TypeError(
            "dataset must be map-style, with __len__ and __getitem__, since samplers address samples "
            f"by index; found {kind.__name__}"
        )
    if not len(dataset):
        raise ValueError("dataset must have at least 1 sample; found 0")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise TypeError(
            f"dataset must be indexed by 0, 1, ...; found a {kind.__name__} with the keys "
            f"{list(dataset)!r:.80}. Pass one of its values"
        )
    return len(dataset)


def _check_metrics(metrics: Any) -> None:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict of name to function; found {type(metrics).__name__}")
    if not metrics:
        raise ValueError("metrics must have at least 1 entry; found none")
    for name, fn in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"a metric's name must be a str; found {name!r:.60}")
        if not name:
            raise ValueError("a metric's name must not be empty; found ''")
        if not callable(fn) and not isinstance(fn, Total):
            raise TypeError(f"metrics[{name!r}] must be a function or a Total; found {type(fn).__name__}")


def _sample_indices(value: Any, samples: int) -> NDArray[Any]:
    ids = as_vector("sample_indices", value)
    if len(ids) != samples:
        raise ValueError(f"sample_indices must have one id for each of {samples} samples; found {len(ids)}")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"sample_indices must be integers; found {ids.dtype}")
    return ids.cpu().long().numpy()


def _device(value: Any) -> torch.device:
    try:
        return torch.empty(0, device=value).device
    except TypeError:
        raise TypeError(f"device must be a torch.device, a str or None; found {value!r:.60}") from None
    except Exception as error:  # Each of torch's backends has its own way to be absent.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"device must be one that torch can use here; found {value!r} ({cause})") from None
