"""TRL's `GRPOTrainer` and `RLOOTrainer`, on one rank and on two."""

import math

import pytest
import torch

from gpusampler import DataSampler, Linear, Metric, RateSampler, Source, prepare_trainer
from gpusampler.trainers.transformers.generations import _rest_the_settled
from tests.trainers.hugging_face.jobs import (
    job,
    kill,
    killed_job,
    model,
    note,
    notes,
    on,
    settings,
    tokenizer,
)
from tests.trainers.runs import needs, refused

pytestmark = needs("accelerate", "transformers", "trl", "datasets")

PROMPTS, GROUP, ROWS, GENERATIONS = 15, 4, 12, 12
"""A generation has three prompts, so on two ranks the second lies on both."""
SETUPS = {
    # trainer, sampler, steps_per_generation on two ranks, num_iterations, accumulation, workers
    "a generation spans steps": ("GRPO", "rates", 2, 2, 3, 0),
    "a step spans generations": ("RLOO", "rates", 1, 2, 3, 1),
    "a blend": ("GRPO", "blend", 2, 1, 2, 0),
}


def rewards_of(prompt, copy):
    """Return two functions' rewards. Under the weights 1 and 2, only the first two kinds differ."""
    return [
        (copy % 2, None),
        (None, None) if copy == 0 else (0, copy),
        (2 * (copy % 2), 1 - copy % 2),
        (None, None) if copy == 0 else (1, 1),
        (None, None),
    ][prompt % 5]


def sampler_of(kind, dataset, batch_size, grad_accum_steps=1, repeats=GROUP, **ranks):
    sizes = {"batch_size": batch_size, "grad_accum_steps": grad_accum_steps, "repeats": repeats, **ranks}
    if kind == "rates":
        return RateSampler(dataset, lag=3, **sizes)
    return DataSampler([Source(10, metrics=Metric(range(10), Linear(3, 9, 6))), 5], [2, 1], **sizes)


def expected(kind):
    """Return each generation's prompts, from a plain loop that works out the rates by hand."""
    sampler, found, rates = sampler_of(kind, PROMPTS, ROWS, rank=0, world_size=1), [], {}
    while len(found) < GENERATIONS:
        for batch in sampler:
            found.append(batch)
            if kind == "rates":
                for prompt, rate in zip(batch[::GROUP], sampler.rates(batch[::GROUP]).tolist(), strict=True):
                    rates[prompt] = [1, 1, max(rate / 8, 1 / 32), max(rate / 8, 1 / 32), math.nan][prompt % 5]
                sampler.update(batch, [rates[prompt] for prompt in batch])
    return found[:GENERATIONS]


def new_trainer(name, folder, log=None, **changes):
    import trl
    from datasets import Dataset

    def reward(function, number):
        first = trainer.accelerator.process_index * len(number)
        if log and function == 0 and trainer.model.training:
            note(log, number)
        return [rewards_of(prompt, (first + row) % GROUP)[function] for row, prompt in enumerate(number)]

    prompts = Dataset.from_dict({"prompt": [f"w{3 + i}" for i in range(PROMPTS)], "number": range(PROMPTS)})
    fixed = {"num_generations": GROUP, "max_completion_length": 2, "reward_weights": [1.0, 2.0], "beta": 0.0}
    trainer = getattr(trl, f"{name}Trainer")(
        model(),
        [lambda number, **_: reward(0, number), lambda number, **_: reward(1, number)],
        getattr(trl, f"{name}Config")(**settings(folder, **fixed, **changes)),
        train_dataset=prompts,
        eval_dataset=prompts.select([2, 3]),
        processing_class=tokenizer(),
    )
    return trainer


def train(folder, setup, log, checkpoint=None, kill_at=None):
    name, kind, cuts, iterations, accumulation, workers = SETUPS[setup]
    more = 2 // torch.distributed.get_world_size()
    trainer = new_trainer(
        name,
        folder,
        folder / log,
        per_device_train_batch_size=ROWS // 2 // cuts,
        steps_per_generation=cuts * more,
        num_iterations=iterations,
        gradient_accumulation_steps=accumulation * more,
        max_steps=GENERATIONS * cuts * iterations // accumulation,
        dataloader_num_workers=workers,
        per_device_eval_batch_size=GROUP,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps" if kill_at else "no",
        save_steps=kill_at or 1,
    )
    on(trainer, "on_substep_end", lambda: trainer.state.global_step == kill_at and kill())
    prepare_trainer(trainer, lambda *sizes: sampler_of(kind, *sizes)).train(checkpoint)
    assert any("eval_loss" in entry for entry in trainer.state.log_history)


@pytest.mark.parametrize(("setup", "step"), list(zip(SETUPS, (7, 3, 7), strict=True)))
def test_the_prompts_are_those_of_a_plain_loop_through_a_kill_and_a_resume(tmp_path, setup, step):
    _, kind, cuts, iterations, accumulation, _ = SETUPS[setup]
    truth, under_way = expected(kind), step * accumulation // (cuts * iterations)
    if kind == "rates":
        late = [prompt for batch in truth[-3:] for prompt in batch]
        assert sum(prompt % 5 in (2, 3) for prompt in late) < 0.2 * len(late)  # where uniform draws give 0.4

    killed_job(2, train, tmp_path, setup, "before", None, step)
    assert [first + second for first, second in notes(tmp_path / "before")] == truth[: under_way + 1]
    for ranks in (1, 2) if setup == "a generation spans steps" else (1,):
        job(ranks, train, tmp_path, setup, f"on{ranks}", str(tmp_path / f"checkpoint-{step}"))
        assert [[i for part in parts for i in part] for parts in notes(tmp_path / f"on{ranks}")] == truth[
            under_way:
        ]


def weights_after_a_resume(folder):
    def weights(checkpoint):
        sizes = {"per_device_train_batch_size": ROWS, "max_steps": 7, "learning_rate": 0.1}
        trainer = new_trainer(
            "GRPO", folder, save_strategy="no" if checkpoint else "steps", save_steps=2, **sizes
        )
        prepare_trainer(trainer, lambda *sizes: sampler_of("rates", *sizes)).train(checkpoint)
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()

    assert weights(None) == weights(str(folder / "checkpoint-2"))


def test_a_resume_inside_an_epoch_generates_the_same_completions(tmp_path):
    job(1, weights_after_a_resume, tmp_path)


def resume_the_same_trainer(folder):
    sizes = {"per_device_train_batch_size": ROWS, "num_iterations": 2, "max_steps": 4}
    trainer = new_trainer("GRPO", folder, folder / "log", save_strategy="steps", save_steps=1, **sizes)
    prepare_trainer(trainer, lambda *sizes: sampler_of("blend", *sizes)).train()
    trainer.train(str(folder / "checkpoint-1"))


def test_a_trainer_that_goes_back_into_a_generation_does_not_train_on_its_last_completions(tmp_path):
    job(1, resume_the_same_trainer, tmp_path)
    assert [prompts for (prompts,) in notes(tmp_path / "log")] == expected("blend")[:2] * 2


def own_rates_and_refusals(folder):
    def rated(*sizes, **changes):
        return sampler_of("rates", *sizes, **changes)

    def rate_fn(rewards, rates):
        given.append((rewards, rates))
        return rewards.nansum(1) + 5

    def new(name="GRPO", **changes):
        return new_trainer(name, folder, per_device_train_batch_size=ROWS, max_steps=1, **changes)

    given, trainer = [], new("RLOO", reward_clip_range=(0, 4))
    prepare_trainer(trainer, rated, rate_fn=rate_fn).train()
    nan = math.nan
    by_kind = [[0, 1, 0, 1], [nan, 2, 4, 4], [2, 2, 2, 2], [nan, 3, 3, 3], [nan] * 4]
    [(rewards, rates)] = given
    right = torch.tensor([by_kind[prompt % 5] for prompt in expected("rates")[0][::GROUP]])
    torch.testing.assert_close(rewards, right.float(), equal_nan=True)
    assert rates.tolist() == [1, 1, 1]

    trainer = new()
    for make_sampler, options, pattern in (
        (
            lambda *sizes: rated(*sizes, repeats=2),
            {},
            "with repeats=4, the trainer's num_generations.*repeats=2",
        ),
        (lambda dataset, *_: rated(dataset, 4), {}, "must be 12 and 1, .* found 4 and 1"),
        (lambda *sizes: sampler_of("blend", *sizes), {"rate_fn": rate_fn}, "rate_fn needs a RateSampler"),
        (rated, {"rate_fn": lambda rewards, _: rewards}, r"each of 3 prompts; found shape \[3, 4\]"),
        (rated, {"loss_mean_over": "tokens"}, "loss_mean_over must be left out"),
    ):
        with refused(ValueError, pattern):
            prepare_trainer(trainer, make_sampler, **options).train()
    with refused(ValueError, "shuffle_dataset must be True"):
        prepare_trainer(new(shuffle_dataset=False), rated)
    del trainer._buffered_inputs
    with refused(TypeError, "needs GRPOTrainer._buffered_inputs, which this release"):
        prepare_trainer(trainer, rated)


def test_rate_fn_gets_the_trainers_rewards_and_what_does_not_fit_is_refused(tmp_path):
    job(1, own_rates_and_refusals, tmp_path)


def test_the_default_rates():
    nan, close = math.nan, 1 + 2**-23
    rewards = torch.tensor([[1, 1, close], [0.1] * 3, [0.1] * 3, [0.1] * 3, [nan, 2, 2], [nan, nan, 1]])
    rates = _rest_the_settled(rewards, torch.tensor([1 / 8, 1, 1 / 8, 1 / 64, 2, 1]))
    torch.testing.assert_close(rates, torch.tensor([1, 1 / 8, 1 / 32, 1 / 64, 1 / 4, nan]), equal_nan=True)
