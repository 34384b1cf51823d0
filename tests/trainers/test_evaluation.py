"""`EvalLoader` on 1, 2 and 3 real ranks: `gather`, and the recipes of its page with a sharded model."""

import copy
import gc
import logging
import os
import re
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from gpusampler import EvalLoader, Packed, Padded
from tests.processes import ROOT, run_ranks
from tests.trainers.runs import WORKERS, needs

pytestmark = needs("lightning", "accelerate")

LENGTHS = [1 + 7 * i % 23 for i in range(31)]
TEXTS = [1 + (torch.arange(length) * (i + 1)) % 29 for i, length in enumerate(LENGTHS)]
# On 2 and 3 ranks, 7 batches of 1 need filler; on 3, so do 2 samples.
SETUPS = [(31, 4, False), (31, 4, True), (31, Padded(48), True), (31, Packed(64), True), (7, 1, False)]
SETUPS += [(2, Packed(64), True)]
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(30, 6), torch.nn.Linear(6, 6)

    def forward(self, tokens):
        return (self.head(self.embedding(tokens)).square().sum(2) * (tokens > 0)).sum(1)


def shard(model):
    """Shard the layers, so that each forward pass has collectives, and uneven ranks would hang."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in (model.embedding, model.head):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    return fully_shard(model, mesh=mesh)


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def follow(heading, n, batch_size, by_length, **names):
    """Run a recipe, and return its names and each sample's loss, computed alone by a whole model."""
    text = (ROOT / "docs" / "evaluation.md").read_text()
    code = re.search(rf"^### {heading}\n.*?^```python\n(.*?)^```", text, re.M | re.S)[1]
    options = {"collate_fn": pad, "lengths": LENGTHS[:n] if by_length else None}
    exec(code, names := {"dataset": TEXTS[:n], "batch_size": batch_size, "options": options, **names})
    with torch.no_grad():
        return names, torch.cat(list(map(Scorer(), (text[None] for text in TEXTS[:n]))))


def check_loop(heading, **names):
    model = shard(Scorer())
    for setup in SETUPS:
        found, truth = follow(heading, *setup, model=model, **names)
        torch.testing.assert_close(found["losses"], truth)
    assert len(model.head.weight.to_local()) == 6 // dist.get_world_size()


def a_plain_loop():
    check_loop("A plain loop", device="cpu")


def accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    assert accelerator.num_processes == dist.get_world_size()
    check_loop("Accelerate", accelerator=accelerator)

    loader = EvalLoader(range(20), 2)
    assert accelerator.prepare(loader) is loader
    assert [accelerator.gradient_state.end_of_dataloader for _ in loader][-2:] == [False, True]
    assert not accelerator.gradient_state.in_dataloader
    accelerator.state.device = torch.device("meta")
    assert all(batch.is_meta for batch in accelerator.prepare(EvalLoader(range(20), 2)))
    with pytest.raises(ValueError, match="rank 0 of 5"):
        accelerator.prepare(EvalLoader(range(20), 2, rank=0, world_size=5))


def fabric():
    import lightning as L

    fabric = L.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    check_loop("Fabric", fabric=fabric)
    wrapped = fabric.setup_dataloaders(EvalLoader(range(31), Padded(48), lengths=LENGTHS))
    assert [wrapped.indices(number) for number in range(len(wrapped))] == [each.tolist() for each in wrapped]


def lightning_module(setup):
    names, truth = follow("Lightning", *setup)

    class Module(names["Evaluated"]):
        def __init__(self):
            super().__init__()
            self.scorer, self.sharded, self.checked = Scorer(), False, 0

        def configure_model(self):
            self.sharded = self.sharded or bool(shard(self.scorer))

        def forward(self, batch):
            self.checked += self.trainer.sanity_checking
            return self.scorer(batch)

        def train_dataloader(self):
            return DataLoader(TEXTS[:6], collate_fn=pad, batch_size=2)

        def training_step(self, batch):
            return self(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    return Module(), names["predict"], truth


def lightning_trainer(**options):
    import lightning as L
    from lightning.pytorch.strategies import ModelParallelStrategy

    ranks = dist.get_world_size()
    strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    return L.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, max_epochs=1, **QUIET, **options)


def lightning():
    for setup in SETUPS:
        (module, predict, truth), trainer = lightning_module(setup), lightning_trainer()
        mean = pytest.approx(truth.mean().item(), rel=1e-5)
        trainer.fit(module)
        assert module.checked == min(2, len(trainer.val_dataloaders))
        assert trainer.callback_metrics["loss"].item() == mean
        assert trainer.validate(module, verbose=False) == [{"loss": mean}]
        assert trainer.test(module, verbose=False) == [{"median": pytest.approx(truth.median().item())}]
        torch.testing.assert_close(predict(trainer, module), truth)


def lightning_with_a_loader_from_outside_its_hooks():
    from lightning.pytorch.callbacks import BasePredictionWriter

    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.batch_indices = copy.deepcopy(batch_indices)

    module, _, truth = lightning_module(SETUPS[0])
    loader = EvalLoader(TEXTS, batch_size=Padded(48), lengths=LENGTHS, collate_fn=pad, **WORKERS)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(batch sampler|DistributedSampler|batch indices)")
        outputs = lightning_trainer(callbacks=[writer := Writer("epoch")]).predict(module, loader)
    torch.testing.assert_close(loader.gather(outputs), truth)
    assert writer.batch_indices == [[loader.indices(number) for number in range(len(loader))]]

    (trainer := lightning_trainer(overfit_batches=100)).fit(module)
    assert trainer.callback_metrics["loss"].item() == pytest.approx(truth.mean().item(), rel=1e-5)


def gather_carries_any_dtype_shape_and_object():
    for n in (1, 31):
        loader, ids = EvalLoader(range(n), Packed(48), lengths=LENGTHS[:n]), torch.arange(n)
        changes = [
            lambda x, dtype=dtype: x.to(dtype) for dtype in (torch.bfloat16, torch.uint16, torch.cdouble)
        ]
        changes += [lambda x: x % 2 == 0, lambda x: x[:, None].expand(-1, 3), lambda x: x[:, None][:, :0]]
        for change in changes:
            with torch.inference_mode():
                found = loader.gather(map(change, loader))
            torch.testing.assert_close(found, change(ids), rtol=0, atol=0)

        found = loader.gather(
            [[{"id": i, "row": TEXTS[i].half()} for i in batch.tolist()] for batch in loader]
        )
        assert [each["id"] for each in found] == ids.tolist()
        torch.testing.assert_close([each["row"] for each in found], [text.half() for text in TEXTS[:n]])

    mixed = loader.gather([batch.double() if dist.get_rank() == 0 else batch.half() for batch in loader])
    torch.testing.assert_close(mixed, ids.double())

    rows = loader.gather([list(torch.zeros(1000, 8)[: len(batch)]) for batch in loader])
    assert dist.get_world_size() == 1 or {row.untyped_storage().nbytes() for row in rows} == {32}

    loader = EvalLoader(range(7), 1)
    outputs = [batch if loader.indices(number) else None for number, batch in enumerate(loader)]
    assert loader.gather(outputs).tolist() == list(range(7))


def gather_takes_three_collectives_however_many_batches():
    count = dist.group.WORLD._get_sequence_number_for_group
    for n in (6, 600):
        loader = EvalLoader(range(n), 2)
        outputs, before = list(loader), count()
        loader.gather(outputs)
        assert count() - before == (3 if dist.get_world_size() > 1 else 0)


def a_fault_on_one_rank_is_raised_on_all():
    last = dist.get_world_size() - 1
    odd, loader = dist.get_rank() == last, EvalLoader(range(24), 2)
    good = list(loader)
    faults = [
        (good[1:], ValueError, "an entry for each of this rank's"),
        ([None] * len(good), TypeError, r"outputs\[0\] must be a tensor or a list"),
        ((1 // 0 for _ in good), RuntimeError if last else ZeroDivisionError, "by zero"),
    ]
    if last:
        faults += [([[lambda: 0] * 2 for _ in good], RuntimeError, "(pickle|local object)")]
    for outputs, kind, message in faults:
        with pytest.raises(kind, match=f"on rank {last}: .*{message}" if last else message):
            loader.gather(outputs if odd else good)
    if last:
        for outputs, found in (
            ([x[:, None] for x in good], r"shape \[1\]"),
            ([[0, 0] for _ in good], "a list"),
        ):
            with pytest.raises(ValueError, match=rf"shape \[\] on rank 0 and .*{found} on rank {last}"):
                loader.gather(outputs if odd else good)
        # In the second case, the ids of two ranks together happen to be those of the longer dataset.
        for own in (EvalLoader(range(24), 2 + 2 * odd), EvalLoader(range(last + 2 - odd), 1)):
            with pytest.raises(ValueError, match="same dataset, batch_size and lengths"):
                own.gather(list(own))
    assert loader.gather(good).tolist() == list(range(24))


def gather_stays_within_a_data_parallel_group():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    group, _ = dist.new_subgroups_by_enumeration(
        [list(range(i, world_size, 2)) for i in range(2)[:world_size]]
    )
    loader = EvalLoader(range(31), Padded(48), lengths=LENGTHS, group=group)
    found = loader.gather([batch + 100 * (rank % 2) for batch in loader])
    assert torch.equal(found, torch.arange(31) + 100 * (rank % 2))
    assert (len(loader.sampler) < 31) == (group.size() > 1)


CHECKS = [
    gather_carries_any_dtype_shape_and_object,
    gather_takes_three_collectives_however_many_batches,
    a_fault_on_one_rank_is_raised_on_all,
    gather_stays_within_a_data_parallel_group,
    a_plain_loop,
    accelerate,
    fabric,
    lightning,
    lightning_with_a_loader_from_outside_its_hooks,
]


def run_checks():
    rank, world_size, failures = dist.get_rank(), dist.get_world_size(), {}
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)))
    for check in CHECKS:
        gc.freeze()  # Frameworks collect garbage in every run, which is slow after their imports.
        try:
            check()
            failures[check.__name__, world_size, rank] = None
        except (Exception, pytest.fail.Exception):
            failures[check.__name__, world_size, rank] = traceback.format_exc()
        dist.barrier()
    return failures


def on_three_ranks_and_then_on_two_and_one(folder):
    """Frameworks take seconds to import, so three processes serve all three jobs."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    failures, (job, rank) = run_checks(), divmod(dist.get_rank(), 2)
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"file://{folder}/{job}", rank=rank, world_size=2 - job)
    return {**failures, **run_checks()}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    found = run_ranks(3, on_three_ranks_and_then_on_two_and_one, tmp_path_factory.mktemp("jobs"), timeout=400)
    return {key: failure for each in found for key, failure in each.items()}


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_on_real_ranks(failures, check, world_size):
    for rank in range(world_size):
        failure = failures[check, world_size, rank]
        assert failure is None, f"on rank {rank}:\n{failure}"
