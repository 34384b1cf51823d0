"""The hooks through which a trainer evaluates and predicts from an `EvalLoader`, each sample once."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from gpusampler import checks
from gpusampler.items.packed import Packed
from gpusampler.items.padded import Padded
from gpusampler.trainers.accelerate import model_peers
from gpusampler.trainers.eval_loader import WITH_LENGTHS, EvalLoader
from gpusampler.trainers.loader import check_map_style
from gpusampler.trainers.transformers import losses, stock

_HOOKS = ("get_eval_dataloader", "get_test_dataloader", "evaluation_loop")


class _Means(NamedTuple):
    """A batch's loss, and what TRL logs of it: each a mean over `count` labels or samples."""

    count: int  # type: ignore[assignment]
    values: dict[str, float]


class Evaluation:
    """The trainer's own loop still prepares the model and runs each batch, but gathers nothing."""

    def __init__(self, trainer: Any, batch_size: int | Packed | Padded, mean_over: str | None) -> None:
        from transformers import Trainer

        if not isinstance(batch_size, Packed | Padded):
            checks.integer("eval_batch_size, unless it is Packed or Padded,", batch_size, 1)
        stock.check_internals(trainer, (*_HOOKS, "prediction_step"))
        if name := stock.overridden(trainer, Trainer, (*_HOOKS, "_get_eval_sampler")):
            raise TypeError(
                f"eval_batch_size must be left out, since {type(trainer).__name__} evaluates in a way of its "
                f"own, in {name}"
            )
        stock.check_arguments(
            trainer.args, {"batch_eval_metrics": False}, "eval_batch_size gathers at the end"
        )
        if "loss" in trainer.args.include_for_metrics:
            raise ValueError(
                'include_for_metrics must not have "loss" with eval_batch_size, since a model gives no '
                "loss for each sample; work it out in preprocess_logits_for_metrics"
            )
        if model_peers(trainer.accelerator) > 1:
            raise ValueError("eval_batch_size must be left out under tensor or context parallelism")
        self._trainer, self._batch_size, self._mean_over = trainer, batch_size, mean_over
        self._persistent: dict[str | None, tuple[Any, EvalLoader]] = {}
        datasets = trainer.eval_dataset
        for dataset in datasets.values() if isinstance(datasets, dict) else [datasets]:
            if dataset is not None:  # What is wrong with it should not come out only after an epoch.
                self._new_loader(dataset, self._lengths(dataset))

    def install(self) -> None:
        for name in _HOOKS:
            setattr(self._trainer, name, getattr(self, name))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvalLoader:
        trainer, name = self._trainer, eval_dataset if isinstance(eval_dataset, str) else None
        if name is not None or eval_dataset is None:
            eval_dataset = trainer.eval_dataset if name is None else trainer.eval_dataset[name]
        if eval_dataset is None:
            raise ValueError("evaluation needs an eval_dataset; give one to the trainer, or to evaluate()")
        if not trainer.args.dataloader_persistent_workers:
            return self.get_test_dataloader(eval_dataset)
        if name not in self._persistent or self._persistent[name][0] is not eval_dataset:
            self._persistent[name] = eval_dataset, self.get_test_dataloader(eval_dataset)
        return self._persistent[name][1]

    def get_test_dataloader(self, test_dataset: Any) -> EvalLoader:
        trainer, lengths = self._trainer, self._lengths(test_dataset)
        own = type(trainer).get_test_dataloader(trainer, test_dataset)
        loader = self._new_loader(own.dataset, lengths, **stock.loader_options(own))
        trainer.accelerator.prepare_data_loader(loader)
        return loader

    def _new_loader(self, dataset: Any, lengths: Any, **options: Any) -> EvalLoader:
        try:
            return EvalLoader(dataset, self._batch_size, lengths=lengths, **options)
        except ValueError as error:
            raise ValueError(f"eval_batch_size cannot serve the evaluation data: {error}") from None

    def _lengths(self, dataset: Any) -> Any:
        check_map_style(dataset)
        if not len(dataset) or isinstance(dataset, WITH_LENGTHS):
            return None
        if isinstance(first := dataset[0], Mapping) and np.ndim(first.get("input_ids", [[]])[:1]) == 1:
            if "input_ids" in getattr(dataset, "column_names", ()):
                return dataset["input_ids"]
            return [len(dataset[i]["input_ids"]) for i in range(len(dataset))]
        if isinstance(self._batch_size, Packed | Padded):
            raise ValueError(
                f"eval_batch_size={type(self._batch_size).__name__} needs samples with input_ids, each one "
                "flat list of tokens, to know their lengths. For other samples, such as the pairs of "
                "DPOTrainer and RewardTrainer, pass an int"
            )
        return None

    def evaluation_loop(
        self,
        dataloader: EvalLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        from transformers.trainer_utils import EvalPrediction, denumpify_detensorize

        trainer = self._trainer
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvalLoader):
            return type(trainer).evaluation_loop(trainer, *arguments)
        results = _Results(trainer, dataloader, self._mean_over)
        with (
            mock.patch.object(trainer, "prediction_step", results.step),
            mock.patch.multiple(trainer.args, include_for_metrics=[], average_tokens_across_devices=False),
        ):
            output = type(trainer).evaluation_loop(trainer, *arguments)
        means, arrays, metrics = results.means(), results.arrays(), {}
        if trainer.compute_metrics is not None and {"predictions", "label_ids"} <= arrays.keys():
            metrics = denumpify_detensorize(trainer.compute_metrics(EvalPrediction(**arrays)))
        prefix = f"{metric_key_prefix}_"
        metrics = {prefix + key.removeprefix(prefix): value for key, value in metrics.items()}
        if "loss" in means:
            metrics[f"{prefix}loss"] = means.pop("loss")
        _logged(trainer).update({key: [value] for key, value in means.items()})
        return output._replace(
            predictions=arrays.get("predictions"),
            label_ids=arrays.get("label_ids"),
            metrics={**metrics, **output.metrics},
        )


class _Results:
    """What one pass yields on this rank, and then on all."""

    def __init__(self, trainer: Any, loader: EvalLoader, mean_over: str | None) -> None:
        self._trainer, self._loader, self._mean_over = trainer, loader, mean_over
        self._step: Callable[..., Any] = trainer.prediction_step
        self._with_inputs = "inputs" in trainer.args.include_for_metrics
        # For each batch, a list with an entry for each sample:
        self._means: list[list[_Means | None]] = []
        self._rows: list[list[Any]] = []

    def step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> tuple[None, None, None]:
        """Run the trainer's `prediction_step` as if this rank were alone, and keep all that it returns."""
        trainer, samples = self._trainer, len(self._loader.indices(len(self._means)))
        unit = "samples" if self._mean_over == "samples" else losses.usual_unit(inputs)
        count = losses.count(trainer, inputs, samples, unit)
        logged = _logged(trainer)
        logged.clear()
        with (
            mock.patch.object(trainer, "model_accepts_loss_kwargs", False),
            mock.patch.object(
                trainer.accelerator, "gather", lambda own: pytree.tree_map(torch.atleast_1d, own)
            ),
        ):
            loss, logits, labels = self._step(model, inputs, *args, **options)
        values = {key: each[-1] for key, each in logged.items() if each}
        if loss is not None:
            values["loss"] = float(loss)
        self._means.append([_Means(count, values), *[None] * (samples - 1)])
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        arrays = {"predictions": logits, "label_ids": labels}
        if self._with_inputs and logits is not None:
            arrays["inputs"] = inputs[getattr(trainer.model, "main_input_name", "input_ids")]
        if arrays := {key: value for key, value in arrays.items() if value is not None}:
            self._rows.append(_split(arrays, samples))
        return None, None, None

    def means(self) -> dict[str, float]:
        """Return the mean of each figure over all ranks' labels or samples."""
        sums, counts = collections.defaultdict[str, float](float), collections.Counter[str]()
        for batch in self._loader.gather(self._means):
            for key, value in batch.values.items() if batch and batch.count else ():
                sums[key] += value * batch.count
                counts[key] += batch.count
        return {key: sums[key] / counts[key] for key in sums}

    def arrays(self) -> dict[str, Any]:
        """Return all samples' predictions, labels and inputs, in the form in which `Trainer` gives them."""
        if not self._rows:
            return {}
        try:
            rows = self._loader.gather(self._rows)
        except ValueError as error:
            raise ValueError(
                "compute_metrics and predict need logits and labels with a row for each sample, which a "
                "collator that joins samples, as with padding_free, does not give; use one that pads, with "
                "an int or Padded as eval_batch_size. Name any other output of the model in ignore_keys"
            ) from error
        if not self._trainer.args.eval_do_concat_batches:
            return {key: [row[key] for row in rows] for key in rows[0]}
        leaves, shape = zip(*map(pytree.tree_leaves, rows), strict=True), pytree.tree_structure(rows[0])
        return dict(pytree.tree_unflatten(map(_joined, leaves), shape))


def _split(arrays: Any, samples: int) -> list[Any]:
    """Return a batch of one for each sample, or nothing if the arrays have no row for each."""
    from transformers.trainer_pt_utils import nested_numpify

    leaves, shape = pytree.tree_flatten(nested_numpify(arrays))
    if any(leaf.shape[:1] != (samples,) for leaf in leaves):
        return []
    return [pytree.tree_unflatten([leaf[i : i + 1] for leaf in leaves], shape) for i in range(samples)]


def _joined(rows: Sequence[Any]) -> Any:
    """Join batches of one, and pad them with -100 as `Trainer` does."""
    widths = np.max([row.shape for row in rows], 0)[1:]
    whole = np.full((len(rows), *widths), np.int64(-100), rows[0].dtype)
    for i, row in enumerate(rows):
        whole[i : i + 1][tuple(map(slice, row.shape))] = row
    return whole


def _logged(trainer: Any) -> Any:
    """Return the lists to which TRL's trainers add a value for each batch, and whose means they log."""
    lists = getattr(trainer, "_metrics", None)
    return lists["eval"] if isinstance(lists, dict) and "eval" in lists else {}
