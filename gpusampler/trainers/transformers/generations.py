"""TRL's `GRPOTrainer` and `RLOOTrainer`, which generate from prompts and train on that for a while."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

from gpusampler.runtime.cursor import Place
from gpusampler.samplers.rate import RateSampler
from gpusampler.trainers.loader import Loader
from gpusampler.trainers.transformers.training import Training

RateFunction = Callable[[Tensor, Tensor], Any]
_REST, _LOWEST_RATE = 8, 1 / 32


class GenerationTraining(Training):
    """A sampler's step is one generation, which serves `steps_per_generation * num_iterations` batches.

    The trainer takes all batches of an optimizer's step at once, which may span generations. So it is given
    empty ones, and a generation's prompts are fetched only when it begins. The loader is then always at the
    generation that is being scored.
    """

    _internals = (*Training._internals, "_calculate_rewards", "_buffered_inputs", "_step", "reward_weights")
    _sampling_arguments: ClassVar[Mapping[str, Any]] = {
        **Training._sampling_arguments,
        "shuffle_dataset": True,
    }
    _batches: Iterator[Any] | None = None
    _generation: tuple[int, Place, Any] | None = None
    """The number of the latest generation, the place before it, and its prompts."""

    @staticmethod
    def fits(package: str, name: str) -> bool:
        return package == "trl" and name in ("GRPOTrainer", "RLOOTrainer")

    def _take_options(self, loss_mean_over: str | None, rate_fn: Any) -> None:
        if loss_mean_over is not None:
            raise ValueError(
                f"loss_mean_over must be left out, since {type(self._trainer).__name__} cuts each generation "
                "into equal batches, and weights their tokens itself"
            )
        if rate_fn is not None and not callable(rate_fn):
            raise TypeError(f"rate_fn must be a function of (rewards, rates); found {type(rate_fn).__name__}")
        self._rate_fn: RateFunction | None = rate_fn

    def _new_loader(self, dataset: Any, options: dict[str, Any]) -> Loader:
        trainer = self._trainer
        rows = trainer._train_batch_size * trainer.args.steps_per_generation
        sampler = self._make_sampler(trainer.train_dataset, rows, 1)
        if (repeats := getattr(sampler, "_repeats", None)) != trainer.num_generations:
            raise ValueError(
                f"make_sampler must return a DataSampler or a RateSampler with "
                f"repeats={trainer.num_generations}, the trainer's num_generations, and no token budget, "
                f"which {type(trainer).__name__} cannot take; found {type(sampler).__name__} with {repeats=}"
            )
        found = sampler.batch_size, len(sampler) // sampler.steps_per_epoch
        if found != (rows, 1):
            raise ValueError(
                f"a sampler's step is one generation, so its batch_size and grad_accum_steps must be "
                f"{rows} and 1, as make_sampler is given them; found {found[0]} and {found[1]}"
            )
        if self._rate_fn is not None and not isinstance(sampler, RateSampler):
            raise ValueError(f"rate_fn needs a RateSampler; make_sampler returned a {type(sampler).__name__}")
        return Loader(dataset, sampler, **options)

    def _batches_an_epoch(self, loader: Loader) -> int:
        """Round up to whole steps, since TRL finds its place in a generation from the optimizer's step."""
        accumulation: int = self._trainer.args.gradient_accumulation_steps
        return -(-len(loader) * self._batches_a_generation() // accumulation) * accumulation

    def _batches_a_generation(self) -> int:
        return int(self._trainer.args.steps_per_generation * self._trainer.num_iterations)

    def _batches_done(self) -> int:
        """Return how many batches the optimizer's finished steps have had."""
        return int(self._trainer.state.global_step * self._trainer.args.gradient_accumulation_steps)

    def _place(self, loader: Loader) -> Place:
        """Completions are not saved, so a resumed run generates again what was only partly trained on."""
        if self._generation and self._generation[0] == self._batches_done() // self._batches_a_generation():
            return self._generation[1]
        return loader._progress.place

    def _fetch_step(self, loader: Loader, batches: Iterator[Any], *args: Any, **options: Any) -> Any:
        return [[]] * self._trainer.args.gradient_accumulation_steps, None

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, num_items: Any = None) -> Any:
        trainer, loader = self._trainer, self._loader
        assert loader is not None
        trainer._step = self._batches_done() + next(self._numbers)
        (number, done), progress = divmod(trainer._step, self._batches_a_generation()), loader._progress
        if self._generation is None or self._generation[0] != number:
            self._batches = self._batches or itertools.chain.from_iterable(itertools.repeat(loader))
            self._generation = number, progress.place, next(self._batches)
            progress.note_trained()
            if done:  # A resume within a generation: only without completions does TRL generate here.
                trainer._buffered_inputs = None
        with contextlib.ExitStack() as patches:  # Evaluation calculates rewards too, outside of this.
            if isinstance(sampler := progress.control.sampler, RateSampler):
                score = functools.partial(self._score, trainer._calculate_rewards, sampler, progress.indices)
                patches.enter_context(mock.patch.object(trainer, "_calculate_rewards", score))
            return step(model, self._generation[2], num_items)

    def _score(
        self,
        calculate: Callable[..., Tensor],
        sampler: RateSampler,
        indices: list[int],
        *args: Any,
        **options: Any,
    ) -> Tensor:
        """Return all ranks' rewards by function, as `calculate` does, and give the sampler new rates."""
        trainer, by_function = self._trainer, calculate(*args, **options)
        rewards = (by_function * trainer.reward_weights.to(by_function.device)).nansum(1)
        if bounds := getattr(trainer, "reward_clip_range", None):
            rewards = rewards.clamp(*bounds)
        rewards = rewards.masked_fill(by_function.isnan().all(1), torch.nan).view(-1, trainer.num_generations)
        prompts = trainer.accelerator.gather(torch.tensor(indices, device=rewards.device))
        prompts = prompts[:: trainer.num_generations]
        rate_fn = self._rate_fn or _rest_the_settled
        rates = torch.as_tensor(rate_fn(rewards, sampler.rates(prompts).to(rewards.device)))
        if rates.shape != prompts.shape:
            raise ValueError(
                f"rate_fn must return a rate for each of {len(prompts)} prompts; found shape "
                f"{list(rates.shape)}"
            )
        sampler.update(prompts, rates)
        return by_function

    def _stop(self) -> None:
        self._batches = self._generation = None
        super()._stop()


def _rest_the_settled(rewards: Tensor, rates: Tensor) -> Tensor:
    """Give 1 to a prompt whose rewards differ, and less to the others. Fewer than two rewards say nothing."""
    unscored = rewards.isnan()
    highest = rewards.masked_fill(unscored, -torch.inf).amax(1, keepdim=True)
    differ = (rewards < highest).any(1)
    lower = (rates / _REST).clamp(min=_LOWEST_RATE).minimum(rates)
    return lower.masked_fill(differ, 1).masked_fill((~unscored).sum(1) < 2, torch.nan)
