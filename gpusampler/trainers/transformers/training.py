"""The hooks through which a trainer trains from a `Loader`. Other kinds of trainer have subclasses."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from gpusampler.runtime.cursor import Place
from gpusampler.samplers.data import DataSampler
from gpusampler.samplers.index import IndexSampler
from gpusampler.trainers.loader import Loader, check_map_style
from gpusampler.trainers.requirements import check_accumulation, check_agreement
from gpusampler.trainers.transformers import checkpoints, losses, stock

_HOOKS = ("_inner_training_loop", "get_train_dataloader", "get_batch_samples", "_save_checkpoint")


class Training:
    """Stands in for a few methods of one trainer, and calls each of them in turn."""

    _internals: tuple[str, ...] = (*_HOOKS, "_get_output_dir", "_train_batch_size")
    _sampling_methods: tuple[str, ...] = ("get_train_dataloader", "_get_train_sampler")
    _sampling_arguments: ClassVar[Mapping[str, Any]] = {
        "train_sampling_strategy": "random",
        "group_by_length": False,
        "dataloader_in_order": True,
    }
    _why_not_those = "the sampler decides the order"

    @staticmethod
    def fits(package: str, name: str) -> bool:
        """Whether these hooks are for the trainer class of this name, and so for its subclasses."""
        return (package, name) == ("transformers", "Trainer")

    def __init__(
        self,
        trainer: Any,
        base: type,
        make_sampler: Callable[[Any, int, int], Any],
        loss_mean_over: str | None,
        rate_fn: Any,
    ) -> None:
        self._trainer, self._make_sampler = trainer, make_sampler
        self._check_trainer(base)
        self._take_options(loss_mean_over, rate_fn)
        self._starting = False
        self._checkpoint: str | None = None
        self._loader: Loader | None = None
        self._step_start: tuple[int, Place] | None = None  # of the latest step whose batches were fetched
        self._numbers = itertools.count()  # of the batches within that step
        self._first_try: tuple[int, Any] | None = None  # of `auto_find_batch_size`: its size, and the sampler

    def install(self) -> None:
        for name in _HOOKS:
            setattr(self._trainer, name, getattr(self, name))

    def _check_trainer(self, base: type) -> None:
        trainer = self._trainer
        if name := stock.overridden(trainer, base, self._sampling_methods):
            raise TypeError(
                f"trainer must leave the choice of samples to make_sampler, but {type(trainer).__name__} has "
                f"sampling of its own, in {name}"
            )
        stock.check_internals(trainer, self._internals)
        if trainer.train_dataset is not None:
            check_map_style(trainer.train_dataset)
        stock.check_arguments(trainer.args, self._sampling_arguments, self._why_not_those)
        if getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_size", 1) > 1:
            raise ValueError(
                "sp_size must be 1: with sequence parallelism one batch serves several steps, so the loader "
                "cannot tell where training is"
            )

    def _take_options(self, loss_mean_over: str | None, rate_fn: Any) -> None:
        if rate_fn is not None:
            raise ValueError(
                "rate_fn must be left out, since only GRPOTrainer and RLOOTrainer have rewards; found "
                f"{type(self._trainer).__name__}. Call the sampler's update from a callback instead"
            )
        self._weights = losses.LossWeights(self._trainer, loss_mean_over)

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        from transformers import trainer as module

        trainer, self._starting, self._checkpoint = self._trainer, True, options.get("resume_from_checkpoint")
        skip = functools.partial(_skip_first_batches, module.skip_first_batches)
        step = functools.partial(self._training_step, trainer.training_step)
        try:
            with (
                mock.patch.object(module, "skip_first_batches", skip),
                mock.patch.object(trainer, "training_step", step),
            ):
                output = type(trainer)._inner_training_loop(trainer, batch_size, **options)
        finally:
            self._stop()
        self._first_try = None
        return output

    def _stop(self) -> None:
        self._starting = False
        if self._loader is not None:  # Persistent workers would wait for the garbage collector.
            self._loader._iterator = None

    def get_train_dataloader(self) -> Any:
        loader = self._build()
        if not self._starting:  # Someone wants a look at the batches.
            return loader
        self._starting, self._loader, self._step_start = False, loader, None
        if self._trainer.args.auto_find_batch_size:
            self._check_retry(loader)
        if self._checkpoint is not None and not self._trainer.args.ignore_data_skip:
            self._restore(loader, Path(self._checkpoint))
        # Starting a pass draws the workers' seed. From torch's own generator, that would shift dropout and
        # sampling in a resumed run, whose passes start at other steps.
        loader.generator = torch.Generator().manual_seed((torch.initial_seed() + loader.step) % 2**64)
        check_agreement(loader._progress, self._trainer.accelerator.num_processes)
        return _TrainerEpoch(loader, self._batches_an_epoch(loader))

    def get_batch_samples(self, batches: Iterator[Any], *args: Any, **options: Any) -> Any:
        trainer, loader = self._trainer, self._loader
        if loader is None:
            return type(trainer).get_batch_samples(trainer, batches, *args, **options)
        self._step_start, self._numbers = (trainer.state.global_step, self._place(loader)), itertools.count()
        return self._fetch_step(loader, batches, *args, **options)

    def _fetch_step(self, loader: Loader, batches: Iterator[Any], *args: Any, **options: Any) -> Any:
        trainer, progress, sizes = self._trainer, loader._progress, []

        def noted(batch: Any) -> Any:
            sizes.append(len(progress.indices))
            return batch

        samples, num_items = type(trainer).get_batch_samples(trainer, map(noted, batches), *args, **options)
        progress.note_trained()
        self._weights.plan(samples, sizes, num_items, may_vary=loader.batch_size is None)
        return samples, num_items

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, num_items: Any = None) -> Any:
        accelerator = self._trainer.accelerator
        with contextlib.ExitStack() as patches:
            if self._loader is not None and self._loader.batch_size is None and accelerator.num_processes > 1:
                gather = functools.partial(losses.gather_unequal, accelerator.gather)
                patches.enter_context(mock.patch.object(accelerator, "gather", gather))
            return self._weights.train(step, next(self._numbers), model, inputs, num_items)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **options: Any) -> Any:
        trainer, loader, step = self._trainer, self._loader, self._trainer.state.global_step
        if loader is not None and trainer.args.should_save:
            # A step's batches are all fetched before it, so a save on a signal may come too early for them.
            start = self._step_start
            state = loader._progress.control.state_at(
                start[1] if start and start[0] == step else self._place(loader)
            )
            # The file comes first, since the trainer goes on to upload this checkpoint and delete older ones.
            folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{step}")
            checkpoints.write(folder, state, self._steps_per_epoch(loader))
        return type(trainer)._save_checkpoint(trainer, model, trial, *args, **options)

    def _place(self, loader: Loader) -> Place:
        """Return, between two of the optimizer's steps, where a resumed run must start."""
        return loader._progress.place

    def _build(self) -> Loader:
        trainer = self._trainer
        own = type(trainer).get_train_dataloader(trainer)
        loader = self._new_loader(own.dataset, stock.loader_options(own))
        # The sampler's steps have been checked, and need not be those that DeepSpeed has told Accelerate of.
        with mock.patch.dict(trainer.accelerator.gradient_state.plugin_kwargs, num_steps=1):
            trainer.accelerator.prepare_data_loader(loader)
        return loader

    def _new_loader(self, dataset: Any, options: dict[str, Any]) -> Loader:
        trainer, args = self._trainer, self._trainer.args
        batch_size, accumulation = trainer._train_batch_size, args.gradient_accumulation_steps
        sampler = self._make_sampler(trainer.train_dataset, batch_size, accumulation)
        if isinstance(sampler, IndexSampler):
            options.update(batch_size=batch_size, drop_last=args.dataloader_drop_last)
        loader = Loader(dataset, sampler, **options)
        check_accumulation(
            loader._progress.control.sampler, accumulation, "the trainer's gradient_accumulation_steps"
        )
        return loader

    def _batches_an_epoch(self, loader: Loader) -> int:
        """Return how many batches the trainer is to count as an epoch."""
        return len(loader)

    def _steps_per_epoch(self, loader: Loader) -> int:
        return -(-self._batches_an_epoch(loader) // int(self._trainer.args.gradient_accumulation_steps))

    def _check_retry(self, loader: Loader) -> None:
        """Stop `auto_find_batch_size` once half the batch size still gives the same batches."""
        size, batches = (
            self._trainer._train_batch_size,
            (loader.batch_size, loader._progress.control.sampler._agreement()),
        )
        first_size, first_batches = self._first_try = self._first_try or (size, batches)
        if size <= first_size // 2 and batches == first_batches:
            raise ValueError(
                f"training ran out of memory, and auto_find_batch_size has lowered batch_size from "
                f"{first_size} to {size}, but make_sampler returns the same batches; derive its budget from "
                "batch_size, as in Packed(batch_size * 512)"
            )

    def _restore(self, loader: Loader, folder: Path) -> None:
        if not (folder / checkpoints.STATE_FILE).exists():
            if loader.step:  # `make_sampler` has chosen the place.
                return
            raise FileNotFoundError(
                f"{folder} has no {checkpoints.STATE_FILE}, so it was not saved under prepare_trainer, and "
                "the data would start again; seek the sampler in make_sampler, or set ignore_data_skip=True"
            )
        state, before = checkpoints.read(folder)
        loader.load_state_dict(state)
        if self._trainer.args.max_steps > 0:
            return
        sampler, now = loader._progress.control.sampler, self._steps_per_epoch(loader)
        if now != before:
            raise ValueError(
                f"an epoch had {before} steps in {folder} and now has {now}, so Trainer would miscount the "
                "epochs that are done; set max_steps for this resume"
            )
        if isinstance(sampler, DataSampler) and (shift := sampler._start.shift) % now:
            raise ValueError(
                "exact epochs count from the step of a takeover, so Trainer would stop inside one; set "
                f"max_steps to {(loader.epoch + 1) * now + shift}, where this epoch ends, plus {now} for "
                "each further epoch"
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
