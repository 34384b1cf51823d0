"""A run over token files that resumes, grows or changes its context, followed token by token."""

import itertools
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from gpusampler import DataSampler, Packed, Pieces, Source, TokenFiles, Windows
from tests.tokens.support import write_megatron_index

MEDIAN = 64
LENGTHS = np.random.default_rng(0).lognormal(np.log(MEDIAN), 1.1, 24_000).round().clip(1).astype(int)
pytestmark = pytest.mark.filterwarnings("ignore:batches fill only")


def files_of(*shards, folder="web"):
    """Return files with documents of these lengths. No test here reads a token."""
    Path(folder).mkdir(exist_ok=True)
    for number, lengths in enumerate(shards):
        write_megatron_index(f"{folder}/{number}.idx", lengths)
        with open(f"{folder}/{number}.bin", "wb") as file:
            file.truncate(2 * sum(lengths))
    return TokenFiles([f"{folder}/{number}" for number in range(len(shards))])


def spans_of(cut, lengths, size):
    """Return each sample's tokens, as a slice of all of them."""
    ends = list(itertools.accumulate(lengths.tolist()))
    if cut is Windows:
        return [slice(start, start + size) for start in range(0, ends[-1] - size + 1, size)]
    documents = itertools.pairwise([0, *ends])
    return [slice(at, min(at + size, end)) for start, end in documents for at in range(start, end, size)]


def sampler_of(cut, files, size, **options):
    return DataSampler(cut(files, size), batch_size=Packed(size, rows=16) if cut is Pieces else 16, **options)


def counts_of(spans, ids, lengths):
    counts = np.zeros(lengths.sum(), np.int8)
    for index in ids:
        counts[spans[index]] += 1
    return counts


def half_a_lap(sampler):
    return [index for batch in itertools.islice(sampler, len(sampler) // 2) for index in batch]


def rest_of_the_lap(sampler, spans, seen, first=0):
    """Check that the samples whose first token is unseen come next, each once, and return them."""
    unseen = {index for index, span in enumerate(spans) if not seen[span.start]}
    remaining = set(unseen)
    for batch in itertools.chain.from_iterable(itertools.repeat(sampler)):
        ids = [index - first for index in batch if index >= first]
        if remaining <= set(ids):  # The next lap begins in this batch.
            return unseen
        assert len(set(ids)) == len(ids)
        assert remaining >= set(ids)
        remaining -= set(ids)
    raise AssertionError


@pytest.mark.parametrize(
    ("cut", "before", "after", "share"),
    [
        (Windows, 256, 512, 0.25),
        (Windows, 256, 1024, 0.375),
        (Pieces, 480, 1920, 0.045),
        (Pieces, 128, 512, 0.18),
    ],
)
def test_a_longer_context_repeats_what_the_docs_say(cut, before, after, share):
    files = files_of(LENGTHS)
    old = sampler_of(cut, files, before)
    seen, spans = (
        counts_of(spans_of(cut, LENGTHS, before), half_a_lap(old), LENGTHS),
        spans_of(cut, LENGTHS, after),
    )
    with pytest.warns(UserWarning, match="%") as caught:
        new = sampler_of(cut, files, after).continue_from(old)
    later = counts_of(spans, rest_of_the_lap(new, spans, seen), LENGTHS)
    repeated, skipped = (seen & later).sum() / later.sum(), (seen + later == 0).sum() / later.sum()
    # From seed to seed, the first varies by about 0.003 and the second by up to 0.015.
    assert repeated == pytest.approx(share, abs=0.01)
    assert skipped == pytest.approx(share, abs=0.03)
    (stated,) = [float(each) for w in caught for each in re.findall(r"([\d.]+)%", str(w.message))[:1]]
    assert stated == pytest.approx(100 * repeated, abs=0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cut", [Pieces, Windows])
def test_shortening_to_a_divisor_repeats_and_loses_nothing(cut, backend):
    lengths = LENGTHS[:600]
    files, spans = files_of(lengths[:100], lengths[100:]), spans_of(cut, lengths, 64)
    old = sampler_of(cut, files, 192)
    seen = counts_of(spans_of(cut, lengths, 192), half_a_lap(old), lengths)
    new = sampler_of(cut, files, 64).continue_from(old)
    counts = seen + counts_of(spans, rest_of_the_lap(new, spans, seen), lengths)
    assert (counts[: spans[-1].stop] == 1).all()


@pytest.mark.filterwarnings("ignore:.*%")
@pytest.mark.parametrize("size", [32, 100, 256])
@pytest.mark.parametrize("cut", [Pieces, Windows])
def test_the_context_changes_along_with_all_else_and_then_again(cut, size):
    few, lengths = LENGTHS[:600], LENGTHS[:900]
    old = DataSampler({"web": cut(files_of(few), 64)}, batch_size=Packed(512), seed=5)
    seen = counts_of(spans_of(cut, few, 64), half_a_lap(old), lengths)

    # One more file, one more source before it, dropped samples, other weights and other batches.
    files, spans = files_of(few, lengths[600:], folder="moved"), spans_of(cut, lengths, size)
    other = cut(files_of(LENGTHS[-200:], folder="code"), size)

    def changed():
        sources = {"code": other, "web": Source(cut(files, size), exclude=range(0, len(spans), 7))}
        return DataSampler(sources, [1, 3], batch_size=Packed(size, rows=3), seed=5)

    new = changed().continue_from(old)
    drawn = [
        index - len(other) for batch in itertools.islice(new, 20) for index in batch if index >= len(other)
    ]
    assert all(index % 7 and not seen[spans[index].start] for index in drawn)
    resumed = changed()
    resumed.load_state_dict(json.loads(json.dumps(new.state_dict())))
    done = counts_of(spans, [*drawn, *(i for i, span in enumerate(spans) if seen[span.start])], lengths)
    rest_of_the_lap(resumed, spans, done | counts_of(spans, range(0, len(spans), 7), lengths), len(other))

    sources = {"code": other, "web": cut(files, 50)}
    last = DataSampler(sources, [0, 1], batch_size=Packed(512)).continue_from(new)
    rest_of_the_lap(last, spans_of(cut, lengths, 50), done, len(other))


@pytest.mark.parametrize("cut", [Pieces, Windows])
def test_a_state_fits_only_its_own_files_and_cut(cut):
    first, second = LENGTHS[:100], LENGTHS[100:200]
    old = sampler_of(cut, files_of(first, second), 64)
    seen = counts_of(spans_of(cut, LENGTHS[:200], 64), half_a_lap(old), LENGTHS[:300])
    state = json.loads(json.dumps(old.state_dict()))

    moved = sampler_of(cut, files_of(first, second, folder="moved"), 64)
    moved.load_state_dict(state)
    assert moved.batch_at(moved.step).tolist() == old.batch_at(old.step).tolist()
    grown = sampler_of(cut, files_of(first, second, LENGTHS[200:300], folder="grown"), 64)
    rest_of_the_lap(grown.continue_from(state), spans_of(cut, LENGTHS[:300], 64), seen)

    # The first two have as many tokens and samples as before.
    others = [
        (second, first),
        (LENGTHS[:200],),
        (first, second[:-1]),
        (first, [*second, 500]),
        (first[1:], second),
    ]
    for number, shards in enumerate(others):
        files = files_of(*shards, folder=f"other{number}")
        with pytest.raises(ValueError, match="source '0'"):
            sampler_of(cut, files, 64).load_state_dict(state)
        for size, source in itertools.product((64, 32), (old, state)):
            with pytest.raises(ValueError, match="source '0' must begin with the same documents"):
                sampler_of(cut, files, size).continue_from(source)

    # A shorter cut has more samples, which must not pass for growth.
    files = files_of(first, second)
    shorter = DataSampler(cut(files, 32), batch_size=Packed(64, rows=16) if cut is Pieces else 16)
    with pytest.raises(ValueError, match=rf"{cut.__name__}\(64"):
        shorter.load_state_dict(state)
    with pytest.raises(ValueError, match="source '0'"):
        sampler_of(Windows if cut is Pieces else Pieces, files, 64).continue_from(old)


def test_a_document_that_is_too_long_is_sent_to_pieces():
    files = files_of([10, 100, 20])
    with pytest.raises(ValueError, match="Pieces"):
        DataSampler(files, batch_size=Packed(64))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DataSampler(files, batch_size=Packed(64, too_long="drop"))
    assert any("Pieces" in str(each.message) for each in caught)
