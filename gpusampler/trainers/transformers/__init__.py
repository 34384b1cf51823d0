"""Fits a Hugging Face `Trainer` to a `Loader`, whose state then goes into every checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gpusampler.items.packed import Packed
from gpusampler.items.padded import Padded
from gpusampler.trainers.requirements import check_version
from gpusampler.trainers.transformers.embeddings import EmbeddingTraining
from gpusampler.trainers.transformers.evaluation import Evaluation
from gpusampler.trainers.transformers.generations import GenerationTraining, RateFunction
from gpusampler.trainers.transformers.training import Training

T = TypeVar("T")


def prepare_trainer(
    trainer: T,
    make_sampler: Callable[[Any, int, int], Any],
    *,
    loss_mean_over: str | None = None,
    eval_batch_size: int | Packed | Padded | None = None,
    rate_fn: RateFunction | None = None,
) -> T:
    """Make a `Trainer` train from a `Loader`, and save and restore that loader with every checkpoint.

    Args:
        trainer: A built `transformers.Trainer`, or a subclass such as those of TRL and sentence-transformers.
            It is changed in place, and returned. Its collator and its `dataloader_*` arguments still apply.
        make_sampler: Called as `make_sampler(dataset, batch_size, grad_accum_steps)` when training starts,
            with the dataset as the trainer has packed or filtered it. It returns any of our samplers.
        loss_mean_over: What a batch's loss is the mean over: `"samples"`, or `"tokens"` that have labels.
            Unequal batches are then weighted, so that a step has the gradient of one large batch.
        eval_batch_size: An int, `Packed` or `Padded`. Evaluation and prediction then go through an
            `EvalLoader`, so that each sample counts once, and `eval_loss` is the mean over all labels.
        rate_fn: For `GRPOTrainer` or `RLOOTrainer` with a `RateSampler`. It is given the rewards, of shape
            [prompts, generations] and NaN where unscored, and the prompts' rates, and returns new rates.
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
    kind, base = next(
        (kind, base)
        for base in type(trainer).__mro__
        for kind in (GenerationTraining, EmbeddingTraining, Training)
        if kind.fits(base.__module__.partition(".")[0], base.__name__)
    )
    training = kind(trainer, base, make_sampler, loss_mean_over, rate_fn)
    if eval_batch_size is not None:
        Evaluation(trainer, eval_batch_size, loss_mean_over).install()
    training.install()
    return trainer
