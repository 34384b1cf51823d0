"""Lightning and Fabric, on two ranks."""

import functools
import importlib
import logging
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gpusampler import (
    DataSampler,
    DistributedDeterministicSampler,
    DistributedRandomSampler,
    EvalLoader,
    Loader,
    PrioritySampler,
)
from tests.samplers.support import flat
from tests.trainers.runs import (
    ACCUMULATION,
    BATCH,
    BATCHES,
    EACH_SETUP,
    EPOCHS,
    KINDS,
    SAVED_AFTER,
    STEPS,
    WORKERS,
    N,
    Run,
    bare,
    check_resumes,
    check_takeover,
    expected,
    needs,
    on_two_ranks,
    refused,
    saved_run,
    state_by_recipe,
)

pytestmark = needs("lightning", "torchmetrics")

QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
DDP = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
ALONE = {"rank": 0, "world_size": 1}


def settings(**changes):
    usual = {"max_epochs": EPOCHS, "accumulate_grad_batches": ACCUMULATION, "num_sanity_val_steps": 0}
    return {**DDP, **QUIET, **usual, **changes}


@functools.cache
def model_class(package="lightning"):
    logging.disable(logging.INFO)

    class Model(importlib.import_module(package).LightningModule):
        """Notes its batches in a run, and calls `hooks[name](self)` in each of Lightning's hooks so named."""

        def __init__(self, run, **hooks):
            super().__init__()
            self.layer, self.run, self.hooks, self.synced = torch.nn.Linear(1, 1), run, hooks, []
            for name, hook in hooks.items():
                setattr(self, name, functools.partial(lambda hook, *_: hook(self) and None, hook))

        def training_step(self, batch):
            self.run.train_step(batch)
            return self.layer(batch.float()[:, None]).mean()

        def configure_optimizers(self):
            self.hooks.get("configuring", id)(self)
            return torch.optim.SGD(self.parameters(), lr=0.01)

        def on_before_optimizer_step(self, optimizer):
            self.synced.append(len(self.run.seen))

    return Model


def save(model):
    if model.run.folder.name == "whole":
        model.trainer.save_checkpoint(model.run.new_path())


def fit(run, checkpoint, model=None, options=None, batch_size=BATCH, **changes):
    model = model or model_class()(run, on_train_batch_end=save)
    names = {"model": model, "callbacks": [], "options": options or {}, "batch_size": batch_size}
    run.follow("Lightning", checkpoint, trainer_options=settings(**changes), **names)
    return model


def fit_loader(model, loader, checkpoint=None, package="lightning", **changes):
    from gpusampler.lightning import LoaderCheckpoint

    trainer = importlib.import_module(package).Trainer(callbacks=[LoaderCheckpoint()], **settings(**changes))
    trainer.fit(model, *loader if isinstance(loader, tuple) else [loader], ckpt_path=checkpoint)


def unbroken(kind, folder, **changes):
    run = Run(kind, folder / "whole")
    fit(run, None, **changes)
    return run


@on_two_ranks(*EACH_SETUP)
def test_a_run_resumes_from_any_batch(folder, kind, workers):
    options, every = (WORKERS, 6) if workers else ({}, 1)
    check_resumes(functools.partial(fit, options=options), kind, folder, every)


@on_two_ranks()
def test_released_loader_states_go_on_with_the_same_batches(folder):
    earlier = torch.load(unbroken("shuffle", folder, max_steps=1).saved[-1][1], weights_only=True)
    del earlier["loops"]["fit_loop"]["state_dict"]["combined_loader"]  # Lightning's own copy of the states
    rank, path = dist.get_rank(), folder / f"{dist.get_rank()}.ckpt"
    for kind in KINDS:
        saved = saved_run(kind)
        torch.save(earlier | saved["lightning"], path)
        fit(run := Run(kind, folder, saved["batches"][rank][:SAVED_AFTER]), path)
        assert run.seen == saved["batches"][rank], kind


@on_two_ranks(("max_epochs",), ("max_steps",))
def test_a_run_resumes_from_any_hook(folder, limit):
    hooks = ["on_train_epoch_start", "on_train_batch_start", "on_validation_end", "on_train_epoch_end"]
    changes = {"max_epochs": -1, "max_steps": EPOCHS * STEPS} if limit == "max_steps" else {}

    class Validated(model_class()):
        def setup(self, stage):  # Lightning asks only the data module, and the recipe's has no such loader.
            type(self.trainer.datamodule).val_dataloader = lambda _: [0]

        def validation_step(self, batch):
            pass

    def train(run, checkpoint):
        fit(run, checkpoint, Validated(run, **dict.fromkeys(hooks, save)), val_check_interval=3, **changes)

    check_resumes(train, "feedback", folder)


@on_two_ranks((0,), (1,))
def test_the_loader_may_be_built_before_the_restore_or_anew_for_each_epoch(folder, reload):
    def train(run, checkpoint):
        hooks = {"configuring": lambda model: model.trainer.estimated_stepping_batches}
        model = model_class()(run, on_train_batch_end=save, **hooks)
        fit(run, checkpoint, model, reload_dataloaders_every_n_epochs=reload)

    check_resumes(train, "curriculum", folder, every=2)


@on_two_ranks()
def test_two_optimizers(folder):
    class Manual(model_class()):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD([each], lr=0.01) for each in self.parameters()]

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            for optimizer in self.optimizers():
                optimizer.step()

    def train(run, checkpoint):
        loader = Loader(range(N), run.make_sampler())
        fit_loader(Manual(run, on_train_batch_end=save), loader, checkpoint, accumulate_grad_batches=1)

    check_resumes(train, "curriculum", folder, every=4)


@on_two_ranks(("lightning",), ("pytorch_lightning",))
def test_an_index_sampler_with_workers(folder, package):
    def train(run, checkpoint):
        loader = Loader(range(N), DistributedRandomSampler(N, seed=5), batch_size=BATCH, **WORKERS)
        fit_loader(model_class(package)(run, on_train_batch_end=save), loader, checkpoint, package)

    check_resumes(train, "shuffle", folder, every=7)


@on_two_ranks()
def test_several_loaders(folder):
    class Paired(model_class()):
        def training_step(self, batch):
            self.run.others.append(batch[1].tolist())
            return super().training_step(batch[0])

    others = []

    def train(run, checkpoint):
        run.others = others if checkpoint is None else others[: len(run.seen)]
        shorter = Loader(range(10), DistributedRandomSampler(10), batch_size=1)
        fit_loader(
            Paired(run, on_train_batch_end=save), [Loader(range(N), run.make_sampler()), shorter], checkpoint
        )
        assert run.others == others

    check_resumes(train, "shuffle", folder, every=5)
    assert len({str(others[:5]), str(others[5:10])}) == 2


@on_two_ranks(("max_size",), ("min_size",), ("max_size_cycle",))
def test_combined_loaders_lose_nothing_and_resume(folder, mode):
    from lightning.pytorch.utilities import CombinedLoader

    class Combined(model_class()):
        def training_step(self, batch):
            self.run.seen.append(list(batch))
            return self.layer(torch.ones(1)).mean()

    def train(run, checkpoint=None):
        loaders = [Loader(range(n), DataSampler(n, batch_size=1), collate_fn=list) for n in (6, 4)]
        changes = {"accumulate_grad_batches": 1, "max_epochs": 4 if mode == "min_size" else 2}
        fit_loader(
            Combined(run, on_train_batch_end=save), CombinedLoader(loaders, mode), checkpoint, **changes
        )
        return run

    whole = train(Run(None, folder / "whole"))
    for n, batches in zip((6, 4), zip(*whole.seen, strict=True), strict=True):
        given = [batch for batch in batches if batch is not None]
        assert given == bare(DataSampler(n, batch_size=1), 4)[: len(given)]
    assert len(whole.seen) == 6
    for done, checkpoint in whole.saved[:-1]:
        assert train(Run(None, folder), checkpoint).seen == whole.seen[done:], done


@on_two_ranks()
def test_a_checkpoint_after_one_loaders_error_keeps_the_others_batch(folder):
    import lightning as L
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    from gpusampler.lightning import LoaderCheckpoint

    class Paired(model_class()):
        def training_step(self, batch):
            return super().training_step(batch[0])

    def train(second_collate, checkpoint=None):
        loaders = [Loader(range(N), run.make_sampler(), collate_fn=each) for each in (None, second_collate)]
        callbacks = [LoaderCheckpoint(), OnExceptionCheckpoint(folder)]
        changes = settings(enable_checkpointing=True, default_root_dir=folder, max_epochs=1)
        L.Trainer(callbacks=callbacks, **changes).fit(Paired(run), loaders, ckpt_path=checkpoint)

    run, truth = Run("blend"), expected("blend", 1)
    with refused(ZeroDivisionError, None):
        train(lambda batch: 1 / (batch != truth[2]))
    train(len, folder / "on_exception.ckpt")
    assert run.seen == truth


@on_two_ranks(("max_epochs", 1), ("max_steps", 2))
def test_a_second_fit_goes_on_unless_it_has_other_data(folder, limit, first):
    import lightning as L

    from gpusampler.lightning import LoaderCheckpoint

    def fit_again(sampler, until, dataset=range(N)):
        setattr(trainer.fit_loop if limit == "max_epochs" else trainer.fit_loop.epoch_loop, limit, until)
        run.seen.clear()
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            trainer.fit(model, Loader(dataset, sampler))
        return list(run.seen), str([str(each.message) for each in heard])

    run, callback, changes = Run("blend"), LoaderCheckpoint(), {"max_epochs": -1, limit: first}
    model, trainer = model_class()(run), L.Trainer(callbacks=[callback], **settings(**changes))
    seen = [batch for n in (1, 2) for batch in fit_again(run.make_sampler(), n * first)[0]]
    assert seen == expected("blend")[: len(seen)]
    assert len(seen) == (2 * BATCHES if limit == "max_epochs" else 4 * ACCUMULATION)

    other = functools.partial(DataSampler, 16, batch_size=BATCH, grad_accum_steps=ACCUMULATION)
    seen, heard = fit_again(other(seed=5), 3 * first, range(16))
    assert (seen, "use continue_from" in heard) == (list(other(seed=5)), True)
    assert fit_again(other(seed=6), 4 * first, range(16))[0] == list(other(seed=6))
    trainer = L.Trainer(callbacks=[callback], **settings(**changes))
    assert fit_again(other(seed=6), first, range(16))[0] == list(other(seed=6))


@on_two_ranks((0,), (2,))
def test_a_checkpoint_from_within_a_batch_draws_it_again(folder, workers):
    def train(run, checkpoint=None):
        sampler = PrioritySampler(torch.ones(N), batch_size=BATCH, grad_accum_steps=ACCUMULATION)
        model = model_class()(run, on_train_batch_start=save)
        fit_loader(model, Loader(range(N), sampler, **WORKERS if workers else {}), checkpoint, max_epochs=1)
        return run

    whole = train(Run(None, folder / "whole"))
    assert train(Run(None, folder), whole.saved[2][1]).seen == whole.seen[2:]


@on_two_ranks()
def test_deepspeeds_strategy_finds_a_batch_size(folder):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    for kind, size in (("shuffle", BATCH), ("blend", BATCH), ("packed", 1)):
        # The strategy itself insists on a GPU.
        trainer, loader = mock.Mock(), Loader(range(N), Run(kind).make_sampler())
        trainer.fit_loop._data_source.dataloader.return_value = loader
        strategy = types.SimpleNamespace(lightning_module=types.SimpleNamespace(trainer=trainer))
        assert DeepSpeedStrategy._auto_select_batch_size(strategy) == size


@on_two_ranks()
def test_ranks_must_agree_but_may_peek_or_have_groups_of_their_own(folder):
    rank, sizes = dist.get_rank(), {"batch_size": BATCH, "grad_accum_steps": ACCUMULATION}
    with refused(ValueError, "seed is 0 on 0 and 1 on 1"):
        fit_loader(model_class()(Run(None)), Loader(range(N), DataSampler(N, seed=rank, **sizes)))
    with refused(ValueError, "batch_size is 2 on 0 and 3 on 1"):
        fit_loader(
            model_class()(Run(None)), Loader(range(N), DistributedRandomSampler(N), batch_size=2 + rank)
        )
    alone = [dist.new_group([each]) for each in range(2)][rank]
    own = Loader(range(N), DataSampler(N, seed=rank, group=alone, **sizes))
    peeked = Loader(range(N), Run("feedback").make_sampler())
    kept = iter(peeked)
    if rank == 0:
        next(kept)
    for loader in (own, peeked):
        fit_loader(model_class()(run := Run(None)), loader, max_steps=1)
        assert (len(run.seen), loader.step) == (ACCUMULATION, 1)


@on_two_ranks()
def test_a_checkpoint_keeps_the_latest_priorities(folder):
    def update_and_save(model):
        model.trainer.train_dataloader.sampler.update(torch.arange(N), (torch.arange(N) == 7).float())
        save(model)

    def loader():
        return Loader(range(N), PrioritySampler(torch.ones(N), batch_size=2, grad_accum_steps=2), **WORKERS)

    whole, resumed = Run(None, folder / "whole"), Run(None)
    fit_loader(model_class()(whole, on_train_batch_end=update_and_save), loader(), max_steps=1)
    fit_loader(model_class()(resumed), loader(), whole.saved[0][1], max_epochs=1)
    assert resumed.seen == [[7, 7]] * (BATCHES - 1)


@on_two_ranks((8, 1), (2, 4))
def test_a_resume_on_one_rank_keeps_the_steps_and_the_epochs(folder, batch_size, accumulation):
    whole = unbroken("curriculum", folder)
    truth = bare(Run("curriculum", **ALONE).make_sampler(range(N), batch_size, accumulation))
    for step in (1, STEPS):
        run = Run("curriculum", folder, truth[: step * accumulation], **ALONE)
        changes = {"devices": 1, "strategy": "auto", "accumulate_grad_batches": accumulation}
        model = fit(run, whole.saved[step * ACCUMULATION - 1][1], batch_size=batch_size, **changes)
        assert run.seen == truth
        assert model.synced == [(each + 1) * accumulation for each in range(step, EPOCHS * STEPS)]


@on_two_ranks()
def test_the_epoch_ends_with_the_loaders_after_a_seek(folder):
    def seek_and_save(model):
        if len(model.run.seen) == ACCUMULATION:
            model.trainer.train_dataloader.sampler.seek(2)
        save(model)

    whole, truth = Run("mixture", folder / "whole"), expected("mixture")
    fit(whole, None, model_class()(whole, on_train_batch_end=seek_and_save))
    assert whole.seen == truth[:2] + truth[4:]
    for done, checkpoint in whole.saved[1:4]:
        fit(resumed := Run("mixture", folder, whole.seen[:done]), checkpoint)
        assert resumed.seen == whole.seen


@on_two_ranks()
def test_epochs_of_one_batch_are_no_peeks(folder):
    fit(run := Run("shuffle", folder), None, batch_size=N // 2, max_epochs=5)
    assert flat(run.seen) == flat(expected("shuffle", 5))


@on_two_ranks()
def test_checkpoints_from_before_the_callback(folder):
    import lightning as L

    def plain_fit(run, loader, checkpoint=None):
        model = model_class()(
            run, on_train_batch_end=save, configuring=lambda m: m.trainer.estimated_stepping_batches
        )
        L.Trainer(**settings(use_distributed_sampler=False)).fit(model, loader, ckpt_path=checkpoint)
        return run.saved and run.saved[BATCHES + 1][1]

    run = Run("mixture", folder / "whole")
    checkpoint = plain_fit(run, Loader(range(N), run.make_sampler()))
    fit(resumed := Run("mixture", folder), checkpoint)
    assert resumed.seen == run.seen[BATCHES + 2 :]
    with refused(UserWarning, r"set_epoch\(1\) does not move a Loader.*LoaderCheckpoint"):
        plain_fit(Run("mixture", folder), Loader(range(N), run.make_sampler()), checkpoint)

    run = Run("mixture", folder / "whole")
    checkpoint = plain_fit(run, DataLoader(range(N), batch_sampler=run.make_sampler()))
    with refused(ValueError, "the checkpoint has no Loader's state"):
        fit(Run("mixture", folder), checkpoint)
    (sampler := run.make_sampler()).seek(STEPS + 1)
    fit_loader(model_class()(resumed := Run(None)), Loader(range(N), sampler), checkpoint)
    assert resumed.seen == expected("mixture")[BATCHES + 2 :]


@on_two_ranks()
def test_what_would_go_wrong_is_refused(folder):
    import lightning as L

    class Validated(model_class()):
        def validation_step(self, batch):
            pass

    run = Run("curriculum", folder)
    for limit in (1, 0.5):
        with refused(ValueError, "limit_train_batches .* steps_per_epoch"):
            fit(run, None, limit_train_batches=limit)
    with refused(ValueError, r"accumulate_grad_batches \(4\).*found 2"):
        fit_loader(model_class()(run), Loader(range(N), run.make_sampler()), accumulate_grad_batches=4)
    with refused(ValueError, "rank 0 of 1, but this process is data-parallel rank . of 2"):
        fit(Run("curriculum", folder, **ALONE), None)
    with refused(TypeError, "needs a gpusampler.Loader to train from; found DataLoader"):
        fit_loader(model_class()(run), DataLoader(range(N)))
    with refused(TypeError, "a Loader is for training.* EvalLoader"):
        loaders = tuple(Loader(range(N), run.make_sampler()) for _ in range(2))
        fit_loader(Validated(run), loaders, num_sanity_val_steps=2)
    with warnings.catch_warnings(), refused(UserWarning, "a DataSampler is for training.* EvalLoader"):
        warnings.filterwarnings("error", "a DataSampler")
        loaders = loaders[0], DataLoader(range(N), batch_sampler=DataSampler(N, batch_size=2))
        fit_loader(Validated(run), loaders, num_sanity_val_steps=2, use_distributed_sampler=False)
    with (
        mock.patch("lightning.pytorch.__version__", "2.4.0"),
        refused(ImportError, "lightning must be 2.5 or"),
    ):
        fit(run, None)
    with refused(TypeError, "use_distributed_sampler=False"):
        L.Trainer(**settings()).fit(
            model_class()(run), DataLoader(range(N), batch_sampler=run.make_sampler())
        )
    assert run.seen == []
    fit(run, None, fast_dev_run=True)
    assert len(run.seen) == 1


@on_two_ranks(("shuffle",), ("curriculum",))
def test_predict_takes_a_batch_sampler(folder, kind):
    import lightning as L

    class Predicting(model_class()):
        def predict_step(self, batch):
            return batch.tolist()

    run, trainer = Run(kind), L.Trainer(**settings())
    predicted = trainer.predict(Predicting(run), DataLoader(range(N), batch_sampler=run.make_sampler()))
    assert predicted == expected(kind, 1)
    with refused(TypeError, "for prediction and evaluation, use a DataLoader"):
        trainer.predict(Predicting(run), Loader(range(N), run.make_sampler()))


@on_two_ranks((21, 5), (21, 4), (3, 1))
def test_evaluation_on_uneven_ranks_is_exact(folder, samples, batch_size):
    import lightning as L
    from torchmetrics import MeanMetric

    class Evaluated(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean_loss = MeanMetric()

        def val_dataloader(self):
            sampler = DistributedDeterministicSampler(samples, ddp_drop_last_distributed_round=False)
            return DataLoader(range(samples), batch_size, sampler=sampler)

        def validation_step(self, batch):
            self.mean_loss.update(batch.float() ** 2)

        def on_validation_epoch_end(self):
            self.log("loss", self.mean_loss.compute())

    [found] = L.Trainer(**settings()).validate(Evaluated(), verbose=False)
    assert found["loss"] == pytest.approx(sum(i**2 for i in range(samples)) / samples)


def train_in_fabric(run, checkpoint, **names):
    import lightning as L

    fabric = L.Fabric(**DDP)
    fabric.launch()
    if run.folder.name != "whole":
        fabric.save = lambda *_: None
    run.follow("Fabric", checkpoint, fabric=fabric, model=torch.nn.Linear(1, 1), **names)


@on_two_ranks(*EACH_SETUP)
def test_fabric_resumes_from_any_batch(folder, kind, workers):
    options, every = (WORKERS, 6) if workers else ({}, 1)
    check_resumes(functools.partial(train_in_fabric, options=options), kind, folder, every)


def sharded_fabric():
    """Return a Fabric that saves in shards, and a model that it has set up."""
    import lightning as L
    from lightning.fabric.strategies import ModelParallelStrategy
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def parallelize(model, mesh):
        return parallelize_module(model, mesh["tensor_parallel"], ColwiseParallel())

    strategy = ModelParallelStrategy(parallelize, 2, 1)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    return fabric, fabric.setup(torch.nn.Linear(2, 2))


@on_two_ranks()
def test_fabric_resumes_from_a_sharded_checkpoint(folder):
    fabric, model = sharded_fabric()

    def train(run, checkpoint):
        run.follow("Fabric", checkpoint, fabric=fabric, model=model)
        fabric.save = lambda *_: None

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fabric does not restore")
        with refused(UserWarning, r"Put loader.state_dict\(\) in the state"):
            loader = fabric.setup_dataloaders(Loader(range(N), Run("blend").make_sampler()))
            fabric.save(folder / "unsafe", {"model": model, "loader": loader})
        check_resumes(train, "blend", folder, every=6)


@on_two_ranks()
def test_tensor_parallel_peers_must_not_share_a_group(folder):
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Parallel(model_class()):
        def configure_model(self):
            pass

    def train(run, **ranks):
        loader = Loader(range(N), DistributedRandomSampler(N, **ranks))
        fit_loader(Parallel(run), loader, strategy=ModelParallelStrategy(1, 2), max_steps=1)

    with refused(ValueError, "group must be the data-parallel group"):
        train(Run(None), group=dist.group.WORLD)
    with refused(ValueError, "seed is 0 on 0 and 1 on 1"):
        train(Run(None), seed=dist.get_rank(), **ALONE)
    train(run := Run(None), **ALONE)
    assert flat(run.seen) == list(DistributedRandomSampler(N, **ALONE))[:ACCUMULATION]


@on_two_ranks(("validate",), ("test",), ("predict",))
def test_tensor_parallel_peers_must_evaluate_the_same_batches(folder, stage):
    import lightning as L
    from lightning.pytorch.strategies import ModelParallelStrategy

    from gpusampler.lightning import LoaderCheckpoint

    class Parallel(model_class()):
        def configure_model(self):
            pass

        def test_step(self, batch):
            self.run.train_step(batch)

        validation_step = predict_step = test_step

    def evaluate(strategy, **ranks):
        trainer = L.Trainer(callbacks=[LoaderCheckpoint()], **settings(strategy=strategy))
        getattr(trainer, stage)(Parallel(run := Run(None)), EvalLoader(range(N), 5, **ranks))
        return flat(run.seen)

    with refused(ValueError, "of 2, but this process is data-parallel rank 0 of 1"):
        evaluate(ModelParallelStrategy(1, 2))
    assert evaluate(ModelParallelStrategy(1, 2), **ALONE) == evaluate("ddp", **ALONE) == list(range(N))


@on_two_ranks()
def test_a_run_goes_on_through_continue_from(folder):
    def train(run, checkpoint, steps, epochs):
        assert fit(run, checkpoint, max_steps=steps, max_epochs=-1).trainer.global_step == steps

    check_takeover(train, functools.partial(state_by_recipe, "From a Lightning checkpoint"), folder)


@on_two_ranks()
def test_fabric_goes_on_through_continue_from(folder):
    def train(run, checkpoint, steps, epochs):
        train_in_fabric(run, checkpoint, epochs=epochs)

    check_takeover(train, lambda path: torch.load(path, weights_only=True)["loader"], folder)
