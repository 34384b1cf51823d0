"""Weights a step's batches by their sizes, where a trainer would take the mean of their mean losses."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_IGNORED = -100


class LossWeights:
    """Gives each batch of a step its share of the step's samples or tokens, over all ranks.

    The weights have a mean of 1, so they leave alone how the trainer divides by accumulation and ranks.
    """

    def __init__(self, trainer: Any, mean_over: str | None) -> None:
        if mean_over not in (None, "samples", "tokens"):
            raise ValueError(f'loss_mean_over must be "samples" or "tokens"; found {mean_over!r}')
        if mean_over and _scales_its_loss(trainer):
            raise ValueError(
                f"loss_mean_over must be left out, since this {type(trainer).__name__} scales its loss for "
                "the whole step itself, through compute_loss_func or loss_is_scaled_for_ga"
            )
        self._trainer, self._mean_over = trainer, mean_over
        self._weights: list[float] = []
        self._warned = False

    def plan(self, batches: list[Any], sizes: list[int], num_items: Any, may_vary: bool) -> None:
        """Take note of a step's batches, of `sizes` samples, in which the trainer counted `num_items`."""
        trainer, mean_over = self._trainer, self._mean_over
        if not batches or not (mean_over or (may_vary and not self._warned and self._averages(num_items))):
            return
        unit = mean_over or usual_unit(batches[0])
        _check_unit(trainer, batches[0], unit)
        own = [count(trainer, batch, size, unit) for batch, size in zip(batches, sizes, strict=True)]
        everyone = trainer.accelerator.gather(torch.tensor(own, device=trainer.args.device)).tolist()
        if mean_over:
            self._weights = [each * len(everyone) / max(sum(everyone), 1) for each in own]
        elif min(everyone) != max(everyone):
            self._warned = True
            warnings.warn(
                f"a step's batches have from {min(everyone)} to {max(everyone)} {unit}, but this "
                f"{type(trainer).__name__} gives each batch's mean loss the same weight, which bends the "
                f'gradient; pass loss_mean_over="{unit}" to prepare_trainer',
                stacklevel=2,
            )

    def train(
        self, step: Callable[..., Tensor], number: int, model: Any, inputs: Any, num_items: Any
    ) -> Tensor:
        """Run the trainer's `step` on the batch of this number within the planned step."""
        if not self._mean_over:
            return step(model, inputs, num_items)
        weight, accelerator = self._weights[number], self._trainer.accelerator
        backward = accelerator.backward
        # Without a count of items, the loss is a plain mean.
        with (
            mock.patch.object(self._trainer, "model_accepts_loss_kwargs", False),
            mock.patch.object(accelerator, "backward", lambda loss, **rest: backward(loss * weight, **rest)),
        ):
            loss = step(model, inputs, None)
        return loss * weight if weight else torch.zeros_like(loss)  # The mean over no labels is NaN.

    def _averages(self, num_items: Any) -> bool:
        """Whether each batch's loss is a mean of its own, or at best of its rank's.

        `Trainer` offers its count to any model with `**kwargs`, but of its own only causal ones use it.
        """
        trainer = self._trainer
        if (stated := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
            return not stated
        if _scales_its_loss(trainer):
            return False
        asks = "num_items_in_batch" in inspect.signature(trainer.model.forward).parameters
        shares = trainer.args.average_tokens_across_devices or trainer.args.world_size == 1
        return num_items is None or not (asks or _is_causal(trainer.model)) or not shares


def usual_unit(batch: Any) -> str:
    """Return what the loss of such a batch is the mean over, unless the user knows better."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    of_tokens = isinstance(labels, Tensor) and labels.ndim > 1 and not labels.is_floating_point()
    return "tokens" if of_tokens else "samples"


def count(trainer: Any, batch: Mapping[str, Any], samples: int, unit: str) -> int:
    """Return how many of the unit a batch's loss is the mean over."""
    if unit == "samples":
        return samples
    if "shift_labels" in batch:
        labels = batch["shift_labels"]
    elif isinstance(labels := batch.get("labels"), Tensor):
        labels = labels[..., 1:] if _is_causal(trainer.model) else labels
    else:
        raise ValueError(
            f'loss_mean_over="tokens" counts a batch\'s labels, but this one has only {list(batch)}; where '
            'the loss is a mean over pairs or texts, pass "samples"'
        )
    return int((labels != _IGNORED).sum())


def gather_unequal(gather: Callable[[Any], Any], tensors: Any) -> Any:
    """Do what an accelerator's `gather` does, for tensors whose number of rows differs among the ranks.

    TRL gathers a value for each sample to log it, which would crash or hang.
    """
    from accelerate.utils import recursively_apply

    return recursively_apply(functools.partial(_gather_rows, gather), tensors, error_on_other_type=True)


def _gather_rows(gather: Callable[[Tensor], Tensor], own: Tensor) -> Tensor:
    if own.ndim == 0:
        return gather(own)
    rows = gather(torch.tensor([len(own)], device=own.device)).tolist()
    padded = torch.cat([own.detach(), own.new_zeros((max(rows) - len(own), *own.shape[1:]))])
    return torch.cat([part[:kept] for part, kept in zip(gather(padded).chunk(len(rows)), rows, strict=True)])


def _check_unit(trainer: Any, batch: Mapping[str, Any], unit: str) -> None:
    stock = type(trainer).compute_loss.__module__.startswith(("transformers.", "trl."))
    if unit == "samples" and stock and _is_causal(trainer.model) and usual_unit(batch) == "tokens":
        raise ValueError(
            'loss_mean_over must be "tokens" for a language model\'s own loss, which is a mean over labels; '
            'found "samples"'
        )


def _scales_its_loss(trainer: Any) -> bool:
    return bool(getattr(trainer, "loss_is_scaled_for_ga", None)) or trainer.compute_loss_func is not None


def _is_causal(model: Any) -> bool:
    """Whether the model shifts its labels, so that the first of a row is never predicted."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
