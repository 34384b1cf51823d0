"""Fits a Hugging Face `Trainer` to a `Loader`, whose state then goes into every checkpoint."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from gpusampler.formats.atomic import atomic_write
from gpusampler.runtime.cursor import Place
from gpusampler.samplers.index import IndexSampler
from gpusampler.trainers.loader import Loader, check_map_style
from gpusampler.trainers.requirements import check_accumulation, check_version

T = TypeVar("T")

_STATE_FILE, _WEIGHTS_FILE = "loader_state.json", "loader_weights.npy"
_FROM_THE_STOCK_LOADER = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
)


def prepare_trainer(trainer: T, make_sampler: Callable[[Any, int, int], Any]) -> T:
    """Make a `Trainer` train from a `Loader`, and save and restore that loader with every checkpoint.

    Args:
        trainer: A built `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`. It is changed in
            place, and returned. Its collator and its `dataloader_*` arguments still apply.
        make_sampler: Called as `make_sampler(dataset, batch_size, grad_accum_steps)` when training starts,
            with the dataset as the trainer has packed or filtered it. It returns any of our samplers.
    """
    import transformers

    check_version(transformers)
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer; found {type(trainer).__name__}")
    if not callable(make_sampler):
        raise TypeError(
            "make_sampler must be a function of (dataset, batch_size, grad_accum_steps) that returns a "
            f"sampler; found {type(make_sampler).__name__}"
        )
    _check_trainer(trainer, transformers.Trainer)
    hooks = _Hooks(trainer, make_sampler)
    for name in ("_inner_training_loop", "get_train_dataloader", "get_batch_samples", "_save_checkpoint"):
        setattr(trainer, name, getattr(hooks, name))
    return trainer


class _Hooks:
    """Stands in for four methods of one trainer, and calls each of them in turn."""

    def __init__(self, trainer: Any, make_sampler: Callable[[Any, int, int], Any]) -> None:
        self._trainer, self._make_sampler = trainer, make_sampler
        self._starting = False
        self._checkpoint: str | None = None
        self._loader: Loader | None = None
        self._step_start: tuple[int, Place] | None = None  # of the latest step whose batches were fetched

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        from transformers import trainer as module

        self._starting, self._checkpoint = True, options.get("resume_from_checkpoint")
        original = module.skip_first_batches
        module.skip_first_batches = functools.partial(_skip_first_batches, original)
        try:
            return type(self._trainer)._inner_training_loop(self._trainer, batch_size, **options)
        finally:
            module.skip_first_batches, self._starting = original, False
            if self._loader is not None:  # Persistent workers would wait for the garbage collector.
                self._loader._iterator = None

    def get_train_dataloader(self) -> Any:
        loader = self._build()
        if not self._starting:  # Someone wants a look at the batches.
            return loader
        self._starting, self._loader, self._step_start = False, loader, None
        if self._checkpoint is not None and not self._trainer.args.ignore_data_skip:
            self._restore(loader, Path(self._checkpoint))
        return _TrainerEpoch(loader, len(loader))

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        trainer, loader = self._trainer, self._loader
        if loader is not None:
            self._step_start = trainer.state.global_step, loader._progress.place
        samples = type(trainer).get_batch_samples(trainer, *args, **options)
        if loader is not None:
            loader._progress.note_trained()
        return samples

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> Any:
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._loader is not None and trainer.args.should_save:
            # A step's batches are all fetched before it, so a save on a signal may come too early for them.
            progress, start = self._loader._progress, self._step_start
            state = progress.control.state_at(start[1] if start and start[0] == step else progress.place)
            # The file comes first, since the trainer goes on to upload this checkpoint and delete older ones.
            folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{step}")
            _write(folder, state, self._steps_per_epoch(self._loader))
        return type(trainer)._save_checkpoint(trainer, model, trial, *args, **options)

    def _build(self) -> Loader:
        trainer, args = self._trainer, self._trainer.args
        stock = type(trainer).get_train_dataloader(trainer)
        options = {name: getattr(stock, name) for name in _FROM_THE_STOCK_LOADER}
        batch_size, accumulation = trainer._train_batch_size, args.gradient_accumulation_steps
        sampler = self._make_sampler(trainer.train_dataset, batch_size, accumulation)
        if isinstance(sampler, IndexSampler):
            options.update(batch_size=batch_size, drop_last=args.dataloader_drop_last)
        loader = Loader(stock.dataset, sampler, **options)
        check_accumulation(
            loader._progress.control.sampler, accumulation, "the trainer's gradient_accumulation_steps"
        )
        trainer.accelerator.prepare_data_loader(loader)
        return loader

    def _steps_per_epoch(self, loader: Loader) -> int:
        return -(-len(loader) // int(self._trainer.args.gradient_accumulation_steps))

    def _restore(self, loader: Loader, folder: Path) -> None:
        if not (folder / _STATE_FILE).exists():
            if loader.step:  # `make_sampler` has chosen the place.
                return
            raise FileNotFoundError(
                f"{folder} has no {_STATE_FILE}, so it was not saved under prepare_trainer, and the data "
                "would start again; seek the sampler in make_sampler, or set ignore_data_skip=True"
            )
        state, before = _read(folder)
        loader.load_state_dict(state)
        if (now := self._steps_per_epoch(loader)) != before and self._trainer.args.max_steps <= 0:
            raise ValueError(
                f"an epoch had {before} steps in {folder} and now has {now}, so Trainer would miscount the "
                "epochs that are done; set max_steps for this resume"
            )


class _TrainerEpoch:
    """So many batches of a loader, from wherever it is.

    `Trainer` counts out its epochs from `len()`. After a seek or a change of length they no longer end where
    the loader's do, and only by going on into the loader's next epoch does it reach its last step.
    """

    def __init__(self, loader: Loader, count: int) -> None:
        self.loader, self._count, self._sampler_and_place = loader, count, loader._sampler_and_place

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        yield from itertools.islice(batches, self._count)
        self.loader._progress.note_trained()  # before `batches` is dropped, which ends the loader's pass

    def set_epoch(self, epoch: int) -> None:
        pass


def _skip_first_batches(original: Callable[[Any, int], Any], loader: Any, num_batches: int = 0) -> Any:
    """Shorten a resumed epoch without skipping anything, since the loader's state has done that."""
    if isinstance(loader, _TrainerEpoch):
        return _TrainerEpoch(loader.loader, len(loader) - num_batches)
    return original(loader, num_batches)


def _write(folder: Path, state: dict[str, Any], steps_per_epoch: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(state.get("weights"), torch.Tensor):
        with atomic_write(folder / _WEIGHTS_FILE) as file:
            np.save(file, state.pop("weights").numpy())
    with atomic_write(folder / _STATE_FILE) as file:
        file.write(json.dumps({"loader": state, "steps_per_epoch": steps_per_epoch}).encode())


def _read(folder: Path) -> tuple[dict[str, Any], int]:
    try:
        saved = json.loads((folder / _STATE_FILE).read_bytes())
        state, steps_per_epoch = dict(saved["loader"]), saved["steps_per_epoch"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / _STATE_FILE} is not as prepare_trainer wrote it: {error!r}") from None
    if (folder / _WEIGHTS_FILE).exists():
        state.setdefault("weights", torch.from_numpy(np.load(folder / _WEIGHTS_FILE)))
    return state, steps_per_epoch


def _check_trainer(trainer: Any, base: type) -> None:
    kind = type(trainer)
    for name in ("get_train_dataloader", "_get_train_sampler"):
        if getattr(kind, name) is not getattr(base, name):
            raise TypeError(
                f"trainer must leave the choice of samples to make_sampler, but {kind.__name__} has sampling "
                f"of its own, in {name}"
            )
    if trainer.train_dataset is not None:
        check_map_style(trainer.train_dataset)
    args = trainer.args
    strategy = getattr(args, "train_sampling_strategy", "random")
    for name, found, allowed in (
        ("train_sampling_strategy", strategy, "random"),
        ("group_by_length", getattr(args, "group_by_length", False), False),
        ("dataloader_in_order", getattr(args, "dataloader_in_order", True), True),
    ):
        if found != allowed:
            raise ValueError(f"{name} must be {allowed!r}, as the sampler decides the order; found {found!r}")
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        raise ValueError(
            "sp_size must be 1: with sequence parallelism one batch serves several steps, so the loader "
            "cannot tell where training is"
        )
