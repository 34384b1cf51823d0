"""The trainers of sentence-transformers, which may train from several datasets, each with its own loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from gpusampler.samplers.data import DataSampler
from gpusampler.trainers.loader import Loader
from gpusampler.trainers.transformers.training import Training


class EmbeddingTraining(Training):
    """The stock loader has already joined a `DatasetDict`, and tagged each sample with its dataset's name."""

    _sampling_methods = ("get_train_dataloader", "get_batch_sampler", "get_multi_dataset_batch_sampler")
    _sampling_arguments: ClassVar[Mapping[str, Any]] = {
        **Training._sampling_arguments,
        "batch_sampler": "batch_sampler",
        "multi_dataset_batch_sampler": "proportional",
    }
    _why_not_those = (
        "the sampler decides the batches: remove the argument, and for no duplicates give the sampler "
        "Grouped(1, groups=n, distinct=True)"
    )

    @staticmethod
    def fits(package: str, name: str) -> bool:
        return package == "sentence_transformers"

    def _new_loader(self, dataset: Any, options: dict[str, Any]) -> Loader:
        trainer = self._trainer
        names = list(trainer.train_dataset) if isinstance(trainer.train_dataset, Mapping) else []
        if names:
            options["collate_fn"] = functools.partial(_collate_one_dataset, options["collate_fn"])
        loader = super()._new_loader(dataset, options)
        sources = list(getattr(loader._progress.control.sampler, "_source_names", ()))
        if sources != names and sorted(sources) == sorted(names):
            raise ValueError(
                f"the sampler's sources must be in the datasets' order, {names}; found {sources}"
            )
        functions = trainer.loss.values() if isinstance(trainer.loss, Mapping) else [trainer.loss]
        gathers = (getattr(part, "gather_across_devices", False) for f in functions for part in f.modules())
        if trainer.accelerator.num_processes > 1 and any(gathers):
            _check_ranks_match(loader, trainer.train_dataset.values() if names else [])
        return loader


def _check_ranks_match(loader: Loader, datasets: Iterable[Any]) -> None:
    """Refuse a sampler under which a loss that gathers the ranks' batches would hang."""
    if loader.batch_size is None:
        raise ValueError(
            "a loss with gather_across_devices needs batches of one size on all ranks, but the sampler's "
            "vary; give it an int or Grouped as its batch_size, without exact_epochs"
        )
    sampler = loader._progress.control.sampler
    split = isinstance(sampler, DataSampler) and "split_batches" in sampler._options.used
    if not split and len({_kind(dataset[0]) for dataset in datasets if len(dataset)}) > 1:
        raise ValueError(
            "a loss with gather_across_devices needs all ranks' batches to come from one dataset, since "
            "these differ in their columns, losses or prompts; give the sampler split_batches=True"
        )


def _kind(sample: Mapping[str, Any]) -> Any:
    """Return what the trainer takes from a batch's first sample, and assumes of the others."""
    return sample.get("dataset_name") or tuple(sample)


def _collate_one_dataset(collate: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    if len(kinds := set(map(_kind, samples))) > 1:
        raise ValueError(
            "a batch must come from one dataset, since these differ in their columns, losses or prompts; "
            f"found samples of {sorted(kinds)}. Use batch_size=Grouped(1, groups=n, distinct=True)"
        )
    return collate(samples)
