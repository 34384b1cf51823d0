"""`EvalLoader` in one process: the batches of every rank, and what `gather` makes of outputs."""

import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from gpusampler import Discrete, EvalLoader, Grouped, Packed, Padded, Pieces
from gpusampler.trainers import eval_loader
from tests.trainers.recipes import flat

LENGTHS = [1 + 7 * i % 23 for i in range(40)]
SIZES = [1, 3, 16, Packed(48), Packed(64, max_samples=3), Padded(48), Padded(64, multiple_of=8)]


def of_all_ranks(n, batch_size, world_size, **options):
    return [
        EvalLoader(range(n), batch_size, rank=rank, world_size=world_size, collate_fn=list, **options)
        for rank in range(world_size)
    ]


def fits(batch_size, lengths):
    if isinstance(batch_size, int):
        return len(lengths) <= batch_size
    tokens = sum(lengths)
    if isinstance(batch_size, Padded):
        tokens = len(lengths) * -(-max(lengths) // batch_size.multiple_of) * batch_size.multiple_of
    return tokens <= batch_size.max_tokens and len(lengths) <= (batch_size.max_samples or len(lengths))


def check_pass(loaders):
    """Check the promises of a pass, and return its batches without filler, and the number of those."""
    real, filler = [], 0
    for loader in loaders:
        batches = list(loader)
        assert len(batches) == len(loader) == len(loaders[0])
        for number, batch in enumerate(batches):
            if ids := loader.indices(number):
                assert ids == batch
                real.append(batch)
            else:
                assert len(batch) == 1
                filler += 1
    assert sorted(flat(real)) == list(range(len(loaders[0].dataset)))
    return real, filler


@pytest.mark.parametrize("batch_size", SIZES, ids=str)
def test_each_sample_comes_once_in_as_many_batches_on_every_rank(batch_size):
    rng = random.Random(str(batch_size))
    for n, world_size in [(1, 1), (1, 3), (2, 3), (7, 2), (25, 3), (49, 3), (100, 1), (131, 5)]:
        lengths = [rng.randint(1, 23) for _ in range(n)]
        for given in [lengths, None] if isinstance(batch_size, int) else [lengths]:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                real, filler = check_pass(of_all_ranks(n, batch_size, world_size, lengths=given))
            assert all(fits(batch_size, [lengths[i] for i in batch]) for batch in real)
            if batch_size != 1:
                assert filler == max(0, world_size - n)


def test_a_pass_over_many_chunks_and_stretches_is_whole_and_can_be_asked_in_any_order(monkeypatch):
    monkeypatch.setattr(eval_loader, "_CHUNK", 7)
    monkeypatch.setattr(eval_loader, "_STRETCH", 20)
    for batch_size in (1, 3, Packed(40), Padded(40)):
        loaders = of_all_ranks(203, batch_size, 2, lengths=(LENGTHS * 6)[:203])
        backwards = [loaders[1].indices(number) for number in reversed(range(len(loaders[1])))]
        check_pass(loaders)
        assert list(loaders[1].sampler) == flat(backwards[::-1])
        assert len(loaders[1].sampler) == len(flat(backwards))


def test_without_lengths_batches_follow_the_dataset():
    loaders = of_all_ranks(50, 4, 3)
    assert flat(flat(zip(*loaders, strict=True))) == list(range(50))
    assert loaders[0].batch_size == 4


@pytest.mark.parametrize("batch_size", [8, Padded(4096), Packed(4096)], ids=str)
def test_lengths_even_out_the_ranks_and_group_the_samples(batch_size):
    lengths = np.random.default_rng(0).lognormal(5, 1, 4000).astype(int).clip(1, 4096)
    steps = list(zip(*of_all_ranks(4000, batch_size, 4, lengths=lengths), strict=True))
    if isinstance(batch_size, Packed):
        costs = np.array([[(lengths[batch] ** 2).sum() for batch in step] for step in steps])
    else:
        costs = np.array([[len(batch) * lengths[batch].max() ** 2 for batch in step] for step in steps])
        padded = sum(len(batch) * lengths[batch].max() for batch in flat(steps))
        assert padded < 1.1 * lengths.sum()
    assert costs.max(axis=1).sum() < 1.25 * costs.mean(axis=1).sum()


def test_lengths_come_from_a_column_of_tokens_or_from_token_datasets():
    documents = [[1] * length for length in LENGTHS]
    pieces = Pieces(documents, 16)
    for dataset, options in ((documents, {"lengths": documents}), (pieces, {})):
        loader = EvalLoader(dataset, Packed(32), collate_fn=list, **options)
        sizes = [[len(each if dataset is documents else each["input_ids"]) for each in b] for b in loader]
        assert max(map(sum, sizes)) <= 32
        assert sum(loader.gather(sizes)) == sum(LENGTHS)
        assert len(loader) < len(dataset) / 2


def test_a_sample_over_the_budget_comes_alone_if_asked():
    real, _ = check_pass(of_all_ranks(40, Packed(16, too_long="alone"), 3, lengths=LENGTHS))
    assert all(len(batch) == 1 or sum(LENGTHS[i] for i in batch) <= 16 for batch in real)


def test_a_length_that_cannot_be_served_has_a_remedy_for_evaluation():
    with pytest.raises(ValueError, match=r'found 22 at index 3.*too_long="alone" or, for training, "drop"'):
        EvalLoader(range(40), Packed(16), lengths=LENGTHS)
    with pytest.raises(ValueError, match=r"found 0 at index 1.*out of the dataset or, for training,"):
        EvalLoader(range(2), 2, lengths=[3, 0])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_every_pass_is_the_same_whatever_became_of_the_last(workers):
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = EvalLoader(range(40), Padded(48), lengths=LENGTHS, collate_fn=list, **options if workers else {})
    first = list(loader)
    abandoned = iter(loader)
    assert [next(abandoned), next(abandoned)] == first[:2]
    loader.sampler.set_epoch(3)
    assert list(loader) == first
    if not workers:
        for other in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
            assert list(other) == first
            assert other.gather(first) == list(range(40))


def test_gather_puts_tensors_and_lists_in_the_order_of_the_dataset():
    loader = EvalLoader(range(40), Packed(48), lengths=LENGTHS)
    assert flat(batch.tolist() for batch in loader) != list(range(40))
    weight = torch.ones(2, 3, requires_grad=True)
    rows = loader.gather(batch[:, None, None] * weight for batch in loader)
    assert torch.equal(rows, torch.arange(40.0)[:, None, None].expand(40, 2, 3))
    assert not rows.requires_grad
    things = [object() for _ in range(40)]
    assert loader.gather([[things[i] for i in batch] for batch in loader]) == things


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda good: good[:2], ValueError, "each of this rank's 3 batches; found 2.*sanity check"),
        (lambda good: good * 2, ValueError, "found 6. Append one entry a batch"),
        (torch.cat, TypeError, "a tensor or a list for each batch; found Tensor"),
        (lambda good: None, TypeError, "found NoneType"),
        (
            lambda good: [each.sum() for each in good],
            ValueError,
            r"outputs\[0\].* 2 samples; found shape \[\]",
        ),
        (lambda good: [each[None] for each in good], ValueError, r"found shape \[1, 2\].*packed row"),
        (lambda good: [*good[:2], [1, 2, 3]], ValueError, r"outputs\[2\].*found a list of 3"),
        (lambda good: [(each, each) for each in good], TypeError, "found tuple. Gather each of its fields"),
        (lambda good: [{"x": each} for each in good], TypeError, "found dict. Gather each of its fields"),
        (lambda good: [each.to_sparse() for each in good], TypeError, "dense, local tensor"),
        (lambda good: [*good[:2], [4, 5]], ValueError, "for batch 0 and a list for batch 2"),
        (lambda good: [torch.ones(2, i) for i in (4, 4, 5)], ValueError, r"\[4\] for batch 0 .* \[5\] for"),
    ],
)
def test_gather_names_what_is_wrong_with_the_outputs(change, kind, message):
    loader = EvalLoader(range(6), 2)
    with pytest.raises(kind, match=message):
        loader.gather(change(list(loader)))


def test_gather_on_several_ranks_needs_a_process_group():
    loader = EvalLoader(range(6), 2, rank=0, world_size=2)
    with pytest.raises(RuntimeError, match=r"gather\(\) on 2 ranks needs torch.distributed"):
        loader.gather(list(loader))


@pytest.mark.parametrize(
    ("batch_size", "options", "kind", "message"),
    [
        (0, {}, ValueError, "batch_size.* must be at least 1; found 0"),
        (Grouped(2), {}, TypeError, "batch_size, unless it is Packed or Padded, must be an int"),
        (Discrete([2, 4], [3]), {}, TypeError, "must be an int"),
        (Padded(64), {}, ValueError, "lengths must be given under Padded"),
        (Packed(16, too_long="drop"), {"lengths": LENGTHS}, ValueError, 'too_long must not be "drop"'),
        (4, {"lengths": LENGTHS[1:]}, ValueError, "one value for each of the 40 samples"),
        (4, {"shuffle": True}, ValueError, "shuffle must be left out"),
        (4, {"drop_last": True}, ValueError, "drop_last must be left out"),
        (4, {"sampler": range(4)}, ValueError, "sampler must be left out"),
        (4, {"batch_sampler": [[0]]}, ValueError, "batch_sampler must be left out"),
        (4, {"in_order": False}, ValueError, "in_order must be True"),
    ],
)
def test_arguments_that_would_spoil_a_pass_are_refused(batch_size, options, kind, message):
    with pytest.raises(kind, match=message):
        EvalLoader(range(40), batch_size, **options)


def test_datasets_and_numbers_that_do_not_fit_are_refused():
    class Endless(IterableDataset):
        __iter__ = None

    with pytest.raises(TypeError, match="must be map-style"):
        EvalLoader(Endless(), 4)
    with pytest.raises(ValueError, match="the length of dataset must be at least 1; found 0"):
        EvalLoader([], 4)
    loader = EvalLoader(dataset := list("abcdef"), 4)
    for number in (-1, 2):
        with pytest.raises(ValueError, match=f"number must be from 0 to 1; found {number}"):
            loader.indices(number)
    dataset.append("g")
    with pytest.raises(ValueError, match="the 6 samples that it had when the EvalLoader was built; found 7"):
        iter(loader)
