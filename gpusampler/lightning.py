"""`LoaderCheckpoint`, which keeps a `Loader` and Lightning at one place. Importing this loads Lightning."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from typing import Any

from torch.utils._pytree import tree_leaves

from gpusampler.trainers.loader import Loader
from gpusampler.trainers.requirements import check_accumulation, check_ranks, check_version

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
        self._to_load: list[dict[str, Any]] | None = None
        """The states in the checkpoint that is being resumed, until there are loaders to take them."""
        self._fetches = True
        """Whether Lightning fetches the batches, as it does unless the step takes the iterator."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_version(next(package for package in _PACKAGES if isinstance(trainer, package.Trainer)))
        if stage != "fit":
            return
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
            states = [
                each.control.state_at(each.previous_place if within else each.place)
                for each in (loader._progress for loader in self._loaders)
            ]
        checkpoint["loader_states"] = states

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            # Without this callback Lightning saves the states itself, but does not always restore them.
            own = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
            self._to_load = checkpoint.get("loader_states") or own or []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.setup_data()  # A reload that is due would otherwise come after this, with no hook.
        states, self._to_load = self._to_load, None
        self._adopt(trainer, states)
        if states == [] and trainer.global_step and not any(loader.step for loader in self._loaders):
            raise ValueError(
                "the checkpoint has no Loader's state, so the data would start again; seek the sampler to "
                "the step of the checkpoint"
            )
        if states is not None and self._leads(trainer):
            self._resume_count(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if _training_loaders(trainer) != self._loaders:  # by `reload_dataloaders_every_n_epochs`
            self._adopt(trainer, [loader.state_dict() for loader in self._loaders])

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for loader in self._loaders:
            loader._progress.note_trained()
            if pl_module.automatic_optimization and self._fetches:
                sampler, accumulation = loader._progress.control.sampler, trainer.accumulate_grad_batches
                check_accumulation(sampler, accumulation, "the trainer's accumulate_grad_batches")
        if self._leads(trainer):
            left = self._loaders[0]._progress.batches_left()
            count, fetcher = _count(trainer), trainer.fit_loop._data_fetcher
            fetcher.fetched = max(len(self._loaders[0]) - left, 1)
            fetcher.done = count.is_last_batch = not left
            count.current.increment_by(fetcher.fetched - count.current.ready)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        for loader in self._loaders:  # A step that takes `dataloader_iter` has only now fetched its batch.
            loader._progress.note_trained()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = trainer.val_dataloaders
        if any(isinstance(each, Loader) for each in tree_leaves(getattr(loaders, "flattened", loaders))):
            raise TypeError(
                "a Loader is for training: each pass goes on where the last one stopped, so a validation "
                "would miss samples. Validate from a DataLoader over a DistributedDeterministicSampler"
            )

    def _adopt(self, trainer: Any, states: list[dict[str, Any]] | None) -> None:
        """Take the trainer's current loaders, and give them these states."""
        loaders = _training_loaders(trainer)
        if not loaders:
            found = type(trainer.train_dataloader).__name__
            raise TypeError(f"LoaderCheckpoint needs a gpusampler.Loader to train from; found {found}")
        if states and len(states) != len(loaders):
            raise ValueError(f"the run had {len(states)} training loaders, and now has {len(loaders)}")
        layout = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        for loader in loaders:
            check_ranks(loader._progress.control.sampler, layout["rank"], layout["num_replicas"], "Lightning")
        for loader, state in zip(loaders, states or [], strict=False):
            loader.load_state_dict(state)
        self._loaders = loaders

    def _leads(self, trainer: Any) -> bool:
        """Return whether each of Lightning's batches is one batch of one loader."""
        return len(trainer.fit_loop._combined_loader.flattened) == 1 and self._fetches

    def _resume_count(self, trainer: Any) -> None:
        """Put the restored count of batches in terms of this loader, whose length may be another."""
        loader, count = self._loaders[0], _count(trainer)
        if trainer.fit_loop.restarted_on_epoch_start:  # The count is still that of the epoch before.
            count.reset_on_run()
        count.is_last_batch &= count.current.ready == count.current.processed
        done = len(loader) if count.is_last_batch else max(len(loader) - loader._progress.batches_left(), 0)
        count.current.increment_by(done - count.current.processed)


def _training_loaders(trainer: Any) -> list[Loader]:
    return [each for each in trainer.fit_loop._combined_loader.flattened if isinstance(each, Loader)]


def _count(trainer: Any) -> Any:
    """Return Lightning's count of batches, by which it accumulates, validates and ends an epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress
