"""DeepSpeed's curriculum sampler: its constructor, methods and attributes, over our stream."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.checks import Number
from gpusampler.deepspeed import checkpoints
from gpusampler.deepspeed.clusters import ManualClusters
from gpusampler.deepspeed.config import load_config
from gpusampler.deepspeed.curriculum import ConfiguredCurriculum
from gpusampler.deepspeed.index_files import MetricIndex
from gpusampler.deepspeed.run import Reader, TrainingRun
from gpusampler.deepspeed.scheduler import CurriculumScheduler
from gpusampler.runtime.global_batch import MAX_BATCH, GlobalBatch
from gpusampler.runtime.placement import Device
from gpusampler.runtime.ranks import MAX_WORLD_SIZE, Ranks
from gpusampler.streams.base import MAX_SAMPLES


class DeepSpeedDataSampler(Sampler[list[int]]):
    """A batch sampler with the difficulties and pools of DeepSpeed's, from the same config and index files.

    Each rank draws its own slice: nothing is broadcast, and nothing is written to `data_cluster_path`.
    Steps start at 1, one a global batch. A new iterator carries on where the last one stopped.

    Args:
        data_efficiency_config: That section of the config; omitted keys take DeepSpeed's defaults. The
            whole config, or its path, does too.
        one_epoch_total_samples: The length of the dataset.
        micro_batch_size: The samples in one rank's batch.
        data_parallel_rank, data_parallel_size: Whose slice of each micro-batch to draw, and of how many.
        data_parallel_group, global_rank: Not needed, since ranks do not communicate. The group may be None.
        gradient_accumulation_steps: The micro-batches in a step.
        drop_last: Whether to leave out a partial micro-batch at the end of the run.
        device: Where to draw. By default a GPU if there is one.
    """

    def __init__(
        self,
        data_efficiency_config: Any,
        one_epoch_total_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        data_parallel_group: Any,
        gradient_accumulation_steps: int,
        global_rank: int,
        drop_last: bool = True,
        *,
        device: Device = None,
    ) -> None:
        config = load_config(data_efficiency_config)
        n = checks.integer("one_epoch_total_samples", one_epoch_total_samples, 1, MAX_SAMPLES)
        total = checks.integer(
            "one_epoch_total_samples * data_efficiency.data_sampling.num_epochs",
            n * config.num_epochs,
            1,
            checkpoints.MAX_RUN,
        )
        size = checks.integer("data_parallel_size", data_parallel_size, 1, MAX_WORLD_SIZE)
        self.data_efficiency_config = data_efficiency_config
        self.one_epoch_total_samples = n
        self.micro_batch_size = checks.integer("micro_batch_size", micro_batch_size, 1, MAX_BATCH)
        self.data_parallel_rank = checks.integer("data_parallel_rank", data_parallel_rank, 0, size - 1)
        self.gradient_accumulation_steps = checks.integer(
            "gradient_accumulation_steps", gradient_accumulation_steps, 1
        )
        self.global_rank = global_rank
        self.drop_last = checks.flag("drop_last", drop_last)
        ranks = Ranks(self.data_parallel_rank, size)
        batch = GlobalBatch.of(self.micro_batch_size, self.gradient_accumulation_steps, ranks)
        self._curriculum = ConfiguredCurriculum(config, n, batch, device)
        self._run = TrainingRun(self._curriculum, total, self.drop_last)
        self._reader = Reader(self._run)
        self._loads = 0
        self._start(0, 0)

    def _start(self, position: int, step: int) -> None:
        self._reader.seek(position)
        self._begun = step
        self._shown: tuple[int, dict[str, Number]] | None = None
        self._manual = ManualClusters(self._curriculum)

    def __len__(self) -> int:
        """The samples of all ranks in all epochs, as in DeepSpeed; not the number of batches."""
        return self.total_samples

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._reader)

    @property
    def device(self) -> torch.device:
        """Where indices are drawn."""
        return self._curriculum.placement.stream.backend.device

    @property
    def backend(self) -> str:
        """`"cuda"`, `"native"` or `"numpy"`. All give the same indices."""
        return self._curriculum.placement.stream.backend.name

    @property
    def total_samples(self) -> int:
        return self._run.total

    @property
    def global_batch_size(self) -> int:
        return self._curriculum.batch.size

    @property
    def consumed_samples(self) -> int:
        """The samples of all ranks up to and including the latest micro-batch."""
        return min(self._reader.position, self.total_samples)

    @property
    def curriculum_step(self) -> int:
        """The step of the latest micro-batch, and 0 before the first."""
        return max(-(-self._reader.position // self.global_batch_size), self._begun)

    @property
    def current_difficulties(self) -> dict[str, Number]:
        """Each metric's difficulty at `curriculum_step`. A change to it affects only `get_new_cluster`."""
        step = self.curriculum_step
        if self._shown is None or self._shown[0] != step:
            self._shown = step, self._reached()
        return self._shown[1]

    @current_difficulties.setter
    def current_difficulties(self, difficulties: Mapping[str, Number]) -> None:
        self._shown = self.curriculum_step, dict(difficulties)

    @property
    def curriculum_schedulers(self) -> dict[str, CurriculumScheduler]:
        """Each metric's scheduler, brought up to `curriculum_step`. A fixed one only reports."""
        curriculum, reached = self._curriculum, self._reached()
        for name, scheduler in curriculum.schedulers.items():
            if name not in curriculum.custom:
                scheduler.set_current_difficulty(reached.get(name, scheduler.state["min_difficulty"]))
        return curriculum.schedulers

    @property
    def data_cluster_sizes(self) -> list[int]:
        """How many samples each change of difficulty has admitted, up to `curriculum_step`."""
        return self._clusters().sizes

    @property
    def batch(self) -> list[int]:
        """The ids of all ranks that remain in this step."""
        return self._run.ids(self._reader.position, self.curriculum_step * self.global_batch_size)

    def set_custom_curriculum_learning_schedule(
        self, schedule_func_dict: Mapping[str, Callable[[int], Number]]
    ) -> None:
        """Give the `"custom"` schedules their functions, which must answer alike on all ranks.

        Each is called once a step, when its batch is fetched, until it reaches `max_difficulty`.
        """
        if not isinstance(schedule_func_dict, Mapping):
            found = type(schedule_func_dict).__name__
            raise TypeError(f"schedule_func_dict must be a dict of functions by metric; found {found}")
        schedulers = self._curriculum.schedulers
        custom = [name for name, each in schedulers.items() if each.state["schedule_type"] == "custom"]
        for name, function in schedule_func_dict.items():
            if name in custom:
                schedulers[name].set_custom_get_difficulty(function)
            else:
                warnings.warn(
                    f"the function for {name!r} is ignored: the metrics with a custom schedule are {custom}",
                    stacklevel=2,
                )

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the latest micro-batch. It is plain data, and equal on all ranks."""
        position, step = self._reader.position, self.curriculum_step
        return {
            **self._curriculum.state_at(position),
            "pending": self._run.pending_from(position),
            "consumed_samples": self.consumed_samples,
            "curriculum_step": step,
            "current_difficulties": self._reached(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on exactly from our own state, on any number of ranks with the same global batch.

        From a state of DeepSpeed's sampler the step, difficulties and pending batch carry on, with a warning.
        A state from other data or other schedules is refused, and then nothing changes.
        """
        self._start(*checkpoints.load(self._run, state_dict))
        self._loads += 1

    def get_start_end_idx(self, batch_len: int | None = None) -> tuple[int, int]:
        """Return this rank's slice of a micro-batch of all ranks, by default a whole one."""
        return self._run.slice_of(checks.integer("batch_len", batch_len or self._run.round, 1))

    def get_next_global_batch(self) -> list[int]:
        """Begin the next step, skipping what remains of this one, and return its `batch`."""
        step, size = self.curriculum_step, self.global_batch_size
        batch = self._run.ids(step * size, (step + 1) * size)
        self._reader.seek(step * size)
        self._begun = step + 1
        return batch

    def get_sample_based_on_metric_value(
        self, metric: str, value_start: Number, value_end: Number
    ) -> Array | None:
        """Return the ids with `value_start < value <= value_end`, in file order; None if there are none."""
        index = self._index(metric)
        start = checks.number("value_start", value_start, finite=False)
        end = checks.number("value_end", value_end, finite=False)
        return index.between(index.count_by_value(start), index.count_by_value(end))

    def get_sample_based_on_metric_percentile(
        self, metric: str, percentile_start: Number, percentile_end: Number
    ) -> Array | None:
        """Return the ids between two percentiles, in file order; None if there are none."""
        index = self._index(metric)
        start = checks.number("percentile_start", percentile_start, finite=False)
        end = checks.number("percentile_end", percentile_end, finite=False)
        return index.between(index.count_by_share(start), index.count_by_share(end))

    def get_new_cluster(self, previous_difficulties: Mapping[str, Number]) -> Array:
        """Return the ids that `current_difficulties` admit and the previous ones do not, ascending.

        Steps form their clusters by themselves. Any ids that are in none yet, because `current_difficulties`
        was set by hand, become one for the three methods below. No previous difficulties admit nothing.
        """
        new = self._admitted("current_difficulties", self.current_difficulties)
        if previous_difficulties and self._curriculum.indexes:
            new &= ~self._admitted("previous_difficulties", previous_difficulties)
        self._clusters().add(new)
        return np.flatnonzero(new)

    def sample_from_clusters(self) -> Array:
        """Return how many samples of a global batch each cluster gives, drawn by size with replacement."""
        return self._clusters().quotas(self.global_batch_size)

    def reshuffle_clusters(self, cidx: int) -> None:
        """Give a cluster a new order for `get_sample_from_cluster`. Iteration is not affected."""
        self._clusters().reshuffle(cidx)

    def get_sample_from_cluster(self, cidx: int, num_samples: int) -> list[int]:
        """Return a cluster's next ids, reshuffling it when it runs out. Iteration is not affected."""
        return self._clusters().take(cidx, num_samples)

    def _reached(self) -> dict[str, Number]:
        """Return the difficulties at `curriculum_step`. The curriculum's steps count from 0, one below it."""
        step = self.curriculum_step
        return self._curriculum.difficulties(step - 1) if step else {}

    def _clusters(self) -> ManualClusters:
        return self._manual.at(self.curriculum_step)

    def _index(self, metric: str) -> MetricIndex:
        if metric not in self._curriculum.indexes:
            raise ValueError(
                f"metric must be one with index files, of {list(self._curriculum.indexes)}; found {metric!r}"
            )
        return self._curriculum.indexes[metric]

    def _admitted(self, name: str, difficulties: Mapping[str, Number]) -> Array:
        """Return a mask of the samples that pass all metrics."""
        mask = np.ones(self.one_epoch_total_samples, bool)
        for metric, index in self._curriculum.indexes.items():
            if metric not in difficulties:
                raise ValueError(f"{name} must have the metric {metric!r}; found {difficulties!r}")
            difficulty = checks.number(f"{name}[{metric!r}]", difficulties[metric], finite=False)
            mask[index.ids[index.count(difficulty) :]] = False
        return mask
