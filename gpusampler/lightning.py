"""`LoaderCheckpoint`, which keeps a `Loader` and Lightning at one place. Importing this loads Lightning."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import warnings
from typing import Any

from torch.utils._pytree import tree_leaves

from gpusampler.runtime.cursor import Place
from gpusampler.runtime.sampler import BaseSampler
from gpusampler.runtime.stepped import SteppedSampler
from gpusampler.trainers.eval_loader import EvalLoader
from gpusampler.trainers.loader import Loader
from gpusampler.trainers.requirements import check_accumulation, check_agreement, check_ranks, check_version

__all__ = ["LoaderCheckpoint"]

# Lightning is published under two names, and each one's `Trainer` takes only its own kind of callback.
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError("gpusampler.lightning needs Lightning: pip install lightning", name="lightning")


class LoaderCheckpoint(*(package.Callback for package in _PACKAGES)):  # type: ignore[misc]
    """A callback that saves the state of each training `Loader` in Lightning's checkpoints, and restores it.

    It also keeps Lightning's count of batches at the loader's place, after a seek or a change of layout,
    and refuses settings under which the two would drift apart.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loaders: list[Loader] = []
        self._places: list[Place] = []
        """Where the loaders were when a batch last began."""
        self._last_fit: list[Loader] = []
        """The loaders that this trainer's previous `fit` ended with, until this one has its own."""
        self._to_load: list[dict[str, Any]] | None = None
        """The states in the checkpoint that is being resumed, until there are loaders to take them."""
        self._fetches = True
        """Whether Lightning fetches the batches, as it does unless the step takes the iterator."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_version(next(package for package in _PACKAGES if isinstance(trainer, package.Trainer)))
        if stage != "fit":
            return
        self._last_fit = (self._loaders or self._last_fit) if _count(trainer).total.ready else []
        self._loaders, self._to_load = [], None
        self._fetches = "dataloader_iter" not in inspect.signature(pl_module.training_step).parameters
        limit = trainer.limit_train_batches
        if not (trainer.fast_dev_run or (isinstance(limit, float) and limit == 1)):
            raise ValueError(
                "limit_train_batches and overfit_batches must be left out, or Lightning's epochs are not the "
                f"loader's; found {limit}. To shorten epochs, give the sampler steps_per_epoch or num_draws"
            )

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = self._to_load or []
        if self._loaders:
            fetcher = trainer.fit_loop._data_fetcher
            # A checkpoint from within a batch, after an exception for one, must give that batch again.
            within = fetcher and self._fetches and fetcher.fetched > _count(trainer).current.processed
            states = []
            for loader, place in zip(self._loaders, self._places, strict=True):
                each = loader._progress
                # So must a loader that gave its part of a batch before another loader failed.
                stranded = self._fetches and len(self._loaders) > 1 and each.place != place
                states.append(
                    each.control.state_at(each.previous_place if within or stranded else each.place)
                )
        checkpoint["loader_states"] = states

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            # Without this callback Lightning saves the states itself, but does not always restore them.
            own = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
            self._to_load = checkpoint.get("loader_states") or own or []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.setup_data()  # A reload that is due would otherwise come after this, with no hook.
        states, self._to_load = self._to_load, None
        if states is None:
            _carry_over(self._last_fit, _training_loaders(trainer))
        self._last_fit = []
        self._adopt(trainer, states)
        if states == [] and trainer.global_step and not any(loader.step for loader in self._loaders):
            raise ValueError(
                "the checkpoint has no Loader's state, so the data would start again; seek the sampler to "
                "the step of the checkpoint"
            )
        if states is not None and self._leads(trainer):
            self._resume_count(trainer)
        elif states is not None:
            self._resume_passes(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if _training_loaders(trainer) != self._loaders:  # by `reload_dataloaders_every_n_epochs`
            self._adopt(trainer, [loader.state_dict() for loader in self._loaders])

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._places = [loader._progress.place for loader in self._loaders]
        for loader in self._loaders:
            loader._progress.note_trained()
            if pl_module.automatic_optimization and self._fetches:
                sampler, accumulation = loader._progress.control.sampler, trainer.accumulate_grad_batches
                check_accumulation(sampler, accumulation, "the trainer's accumulate_grad_batches")
        if self._leads(trainer):
            length, left = self._length_and_left()
            count, fetcher = _count(trainer), trainer.fit_loop._data_fetcher
            fetcher.fetched = max(length - left, 1)
            fetcher.done = count.is_last_batch = not left
            count.current.increment_by(fetcher.fetched - count.current.ready)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        for loader in self._loaders:  # A step that takes `dataloader_iter` has only now fetched its batch.
            loader._progress.note_trained()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if any(isinstance(each, Loader) for each in _flattened(trainer.val_dataloaders)):
            raise TypeError(
                "a Loader is for training: each pass goes on where the last one stopped, so a validation "
                "would miss samples. Validate from an EvalLoader"
            )
        _check_evaluation(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _check_evaluation(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _check_evaluation(trainer, trainer.predict_dataloaders)

    def _adopt(self, trainer: Any, states: list[dict[str, Any]] | None) -> None:
        """Take the trainer's current loaders, and give them these states."""
        loaders = _training_loaders(trainer)
        if not loaders:
            found = type(trainer.train_dataloader).__name__
            raise TypeError(f"LoaderCheckpoint needs a gpusampler.Loader to train from; found {found}")
        if states and len(states) != len(loaders):
            raise ValueError(f"the run had {len(states)} training loaders, and now has {len(loaders)}")
        for loader in loaders:
            _check_ranks(trainer, loader._progress.control.sampler)
        for loader, state in zip(loaders, states or [], strict=False):
            loader.load_state_dict(state)
        for loader in loaders:
            check_agreement(loader._progress, trainer.world_size)
        self._loaders, self._places = loaders, [loader._progress.place for loader in loaders]

    def _leads(self, trainer: Any) -> bool:
        """Return whether Lightning's epoch is to end with the first of the loaders' epochs to end."""
        combined = trainer.fit_loop._combined_loader
        together = len(combined.flattened) == 1 or combined._mode == "min_size"
        return together and len(combined.flattened) == len(self._loaders) and self._fetches

    def _length_and_left(self) -> tuple[int, int]:
        return min(map(len, self._loaders)), min(each._progress.batches_left() for each in self._loaders)

    def _resume_count(self, trainer: Any) -> None:
        """Put the restored count of batches in terms of these loaders, whose length may be another."""
        (length, left), count = self._length_and_left(), _count(trainer)
        if trainer.fit_loop.restarted_on_epoch_start:  # The count is still that of the epoch before.
            count.reset_on_run()
        count.is_last_batch &= count.current.ready == count.current.processed
        done = length if count.is_last_batch else max(length - left, 0)
        count.current.increment_by(done - count.current.processed)

    def _resume_passes(self, trainer: Any) -> None:
        """In the midst of Lightning's epoch, a loader that stands at the start of its own has run out."""
        loop, done = trainer.fit_loop, _count(trainer).current.processed
        if self._fetches and loop.restarted_mid_epoch and 0 < done < loop.max_batches:
            for i, each in enumerate(loop._combined_loader.flattened):
                if isinstance(each, Loader) and each._progress.place.position == 0:
                    loop._combined_loader._iterator.iterators[i] = iter(())


def _carry_over(old: list[Loader], new: list[Loader]) -> None:
    """Let a second `fit` go on from the first, with each loader that was only built anew."""
    for before, after in zip(old, new, strict=False):
        if before.step and not after.step and before._first_seed == after._first_seed:
            try:
                after.load_state_dict(before.state_dict())
            except ValueError as error:
                warnings.warn(
                    f"this fit's Loader starts from its first batch, since the last fit's {error}. To change "
                    "a DataSampler and go on, use continue_from",
                    stacklevel=2,
                )


def _check_ranks(trainer: Any, sampler: BaseSampler) -> None:
    layout = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    rank, ranks = layout["rank"], layout["num_replicas"]
    check_ranks(sampler, rank, ranks, "Lightning", trainer.world_size // ranks)


def _check_evaluation(trainer: Any, loaders: Any) -> None:
    for loader in _flattened(loaders):
        if isinstance(loader, EvalLoader) and loader._share.num_replicas > 1:
            _check_ranks(trainer, loader._share._sampler)
        for sampler in (getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)):
            if isinstance(sampler, SteppedSampler):
                warnings.warn(
                    f"a {type(sampler).__name__} is for training: its stream runs on, so an evaluation "
                    "misses some samples and repeats others. Evaluate from an EvalLoader",
                    stacklevel=2,
                )


def _flattened(loaders: Any) -> list[Any]:
    return tree_leaves(getattr(loaders, "flattened", loaders))


def _training_loaders(trainer: Any) -> list[Loader]:
    return [each for each in trainer.fit_loop._combined_loader.flattened if isinstance(each, Loader)]


def _count(trainer: Any) -> Any:
    """Return Lightning's count of batches, by which it accumulates, validates and ends an epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress
