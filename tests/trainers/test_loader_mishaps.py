"""`Loader` when a batch fails, when passes nest, and when what surrounds it would spoil the run."""

import itertools
import multiprocessing
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader

from gpusampler import (
    CurriculumSampler,
    DataSampler,
    DistributedRandomSampler,
    Loader,
    Metric,
    Packed,
    Padded,
    PrioritySampler,
    Source,
)
from gpusampler.trainers.requirements import check_ranks
from tests.processes import run_ranks
from tests.samplers.support import take
from tests.trainers.runs import WORKERS

N = 40
SAMPLERS = {
    "blend": lambda: DataSampler(N, batch_size=4),
    "shuffle": lambda: DistributedRandomSampler(N).batched(4),
    "priority": lambda: PrioritySampler(torch.ones(N), batch_size=4),
}
TRUTH = list(SAMPLERS["blend"]())

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*(fork|worker processes)")


@pytest.fixture(params=["none", "persistent"])
def options(request, monkeypatch):
    """A worker's error leaves its iterator to the garbage collector, which takes seconds to stop it."""
    started, start = [], DataLoader._get_iterator
    monkeypatch.setattr(DataLoader, "_get_iterator", lambda self: started.append(start(self)) or started[-1])
    yield WORKERS if request.param == "persistent" else {}
    for iterator in started:
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()


def failing(batches, error=OSError):
    def collate(batch):
        if batch in batches:
            raise error("unreadable")
        return batch

    return collate


def outcomes(loader):
    """Go through a pass whatever happens, and return its batches, with None for each error."""
    batches, found = iter(loader), []
    while True:
        try:
            found.append(next(batches))
        except OSError:
            found.append(None)
        except StopIteration:
            return found


@pytest.mark.parametrize("kind", SAMPLERS)
def test_next_goes_on_after_an_error_as_in_a_dataloader(kind, options):
    truth = list(SAMPLERS[kind]())
    options = {"collate_fn": failing([truth[i] for i in (0, 4, 5, 9)]), **options}
    loader = Loader(range(N), SAMPLERS[kind](), **options)
    found = outcomes(loader)
    assert found == outcomes(DataLoader(range(N), batch_sampler=SAMPLERS[kind](), **options))
    assert (found.count(None), len(found), loader.step) == (4, 10, 10)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_failed_batch_counts_only_once_training_is_past_it(kind, options):
    truth = list(SAMPLERS[kind]())
    loader = Loader(range(N), SAMPLERS[kind](), collate_fn=failing([truth[2]]), **options)
    resumed = Loader(range(N), SAMPLERS[kind](), collate_fn=list)
    take(batches := iter(loader), 2)
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == truth[2:]
    assert next(batches) == truth[3]
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(loader) == truth[4:]


def test_a_datasets_stop_iteration_does_not_finish_the_epoch(options):
    loader = Loader(range(N), SAMPLERS["blend"](), collate_fn=failing([TRUTH[3]], StopIteration), **options)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(loader)
    assert loader.step == 3


def test_an_interrupt_loses_no_batch():
    loader = Loader(range(N), SAMPLERS["blend"](), collate_fn=failing(bad := [TRUTH[3]], KeyboardInterrupt))
    take(batches := iter(loader), 3)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    bad.clear()
    assert list(batches) == TRUTH[3:]


def test_a_timeout_loses_no_batch():
    ready = multiprocessing.get_context("fork").Event()

    def collate(batch):
        return batch if batch != TRUTH[0] or ready.wait(60) else None

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 0.01}
    loader = Loader(range(N), SAMPLERS["blend"](), collate_fn=collate, **options)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches := iter(loader))
    ready.set()
    batches._loaded._timeout = 60
    assert [(batch, loader.step) for batch in batches] == list(zip(TRUTH, range(1, 11), strict=True))


def test_a_schedules_error_loses_no_batch(options):
    def make(errors):
        def schedule(step):
            if step == 6 and errors:
                raise errors.pop()
            return 20 + step

        return CurriculumSampler(Metric(range(N), schedule), batch_size=4)

    found = outcomes(Loader(range(N), make([OSError()]), collate_fn=list, **options))
    found.remove(None)
    assert found == list(make([]))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_nested_pass_that_repeats_the_first_batch_warns(kind):
    truth, loader = list(SAMPLERS[kind]()), Loader(range(N), SAMPLERS[kind](), collate_fn=list)
    outer = iter(loader)
    assert take(outer, 1) + take(loader, 2) == [truth[0], *truth[:2]]
    with pytest.warns(UserWarning, match="took that for a peek and gave it again"):
        assert list(outer) == truth[2:]


def test_zipped_passes_and_a_habit_of_peeking_inside_a_pass_warn():
    loader = Loader(range(N), SAMPLERS["blend"](), collate_fn=list)
    with pytest.warns(UserWarning, match="gave it again"):
        list(zip(loader, loader, strict=False))
    with pytest.warns(UserWarning, match="passes inside this one keep ending after one batch") as heard:
        [next(iter(loader)) for _ in loader]
    assert len(heard) == 1


def ray_wrapper():
    """Return what Ray Train puts around a loader or, without Ray, a wrapper that fetches one ahead too."""
    try:
        from ray.train.torch.train_loop_utils import _WrappedDataLoader
    except ImportError:
        code = "def wrap(loader): yield from (a for a, _ in pairwise(chain(iter(loader), [None])))"
        exec(code, names := {**vars(itertools), "__name__": "ray.train.torch.train_loop_utils"})
        return names["wrap"]
    return lambda loader: _WrappedDataLoader(loader, torch.device("cpu"), False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_batch_that_ray_fetches_ahead_does_not_count(kind):
    truth, wrap = list(SAMPLERS[kind]()), ray_wrapper()
    loader = Loader(range(N), SAMPLERS[kind](), collate_fn=list)
    assert next(iter(wrap(loader))) == truth[0]
    seen, states = zip(*[(batch, loader.state_dict()) for batch in wrap(loader)], strict=True)
    assert (list(seen), loader.step) == (truth, 10)
    for done, state in enumerate(states[:-1], 1):
        loader.load_state_dict(state)
        assert list(wrap(loader)) == truth[done:]


@pytest.mark.parametrize("kind", SAMPLERS)
def test_batches_of_batches_warn(kind):
    with pytest.warns(UserWarning, match="batches of batches; pass it as batch_sampler="):
        next(iter(DataLoader(torch.arange(N), 2, sampler=SAMPLERS[kind]())))
    assert next(iter(DataLoader(torch.arange(N), None, sampler=SAMPLERS[kind]()))).shape == (4,)
    assert next(iter(DataLoader(range(N), 2, sampler=DistributedRandomSampler(N)))).shape == (2,)


def test_a_dict_of_datasets_is_told_how_to_join_them():
    sampler = DataSampler(datasets := {"a": range(N)}, batch_size=4)
    with pytest.raises(ValueError, match=r"found 1. .* pass ConcatDataset\(datasets.values\(\)\)"):
        Loader(datasets, sampler)
    assert len(Loader(ConcatDataset(datasets.values()), sampler)) == 10


def check_layouts():
    """Two replicas of a model in two parts: the stages of a pipeline lie apart, and tensor peers together."""
    rank, pairs = dist.get_rank(), [dist.new_group(each) for each in ([0, 1], [2, 3], [0, 2], [1, 3])]
    together, apart = (DistributedRandomSampler(N, group=pairs[i]) for i in (rank // 2, 2 + rank % 2))
    check_ranks(together, rank % 2, 2, "Lightning", peers=2)
    check_ranks(apart, rank // 2, 2, "Lightning", peers=2)
    with pytest.raises(ValueError, match="group must be the data-parallel group"):
        check_ranks(DistributedRandomSampler(N, group=dist.group.WORLD), rank // 2, 2, "Lightning", peers=2)


@pytest.mark.slow
def test_a_group_that_has_the_frameworks_own_ranks_is_accepted_in_any_layout():
    run_ranks(4, check_layouts)


LENGTHS = [2 + i * i % 61 for i in range(400)]


def padded(texts, width=0):
    return {"input_ids": torch.zeros(len(texts), max(width, *map(len, texts)))}


def joined(texts):
    return {"input_ids": torch.zeros(1, sum(map(len, texts)))}


def heard_under(rule, collate, lengths=LENGTHS, scale=1):
    texts = [[1] * scale * n for n in lengths]
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        loader = Loader(
            texts, DataSampler(Source(texts, lengths=lengths), batch_size=rule), collate_fn=collate
        )
        heard.clear()  # of what the sampler thinks of these lengths
        list(loader)
    return [str(each.message) for each in heard]


@pytest.mark.parametrize(
    "collate",
    [
        padded,
        lambda texts: (padded(texts), None),
        lambda texts: {"input_ids": padded(texts)["input_ids"].numpy()},
        lambda texts: {"input_ids": padded(texts)["input_ids"].tolist()},
    ],
    ids=["tensor", "pair", "numpy", "lists"],
)
def test_a_collator_that_pads_packed_rows_is_named_once(collate):
    [message] = heard_under(Packed(256), collate)
    assert all(word in message for word in ("budget of 256", "collator pads", "Padded", "padding_free"))


def test_a_batch_whose_warning_is_an_error_counts_as_one_that_failed():
    sampler = DataSampler(Source(400, lengths=LENGTHS), batch_size=Packed(256))
    loader = Loader(range(400), sampler, collate_fn=lambda ids: {"input_ids": torch.zeros(512), "ids": ids})
    batches = iter(loader)
    with pytest.raises(UserWarning, match="collator pads"):
        next(batches)
    assert loader.step == 0
    assert (next(batches)["ids"], loader.step) == (sampler.batch_at(1).tolist(), 2)


def test_only_batches_that_break_their_budget_warn():
    assert heard_under(Packed(256), joined) == heard_under(Padded(256), padded) == []
    assert heard_under(Packed(256), list) == heard_under(8, padded) == []
    assert heard_under(Packed(64, too_long="alone"), joined, [8] * 40 + [500] * 5) == []
    [message] = heard_under(Padded(256), lambda texts: padded(texts, 512))
    assert "pads further than Padded" in message
    [message] = heard_under(Packed(256), joined, scale=3)
    assert "lengths are not those of input_ids" in message
