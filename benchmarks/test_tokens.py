"""Token files, beside Megatron's `GPTDataset` and OLMo-core's datasets: start-up, reading and memory."""

import collections
import functools
import itertools
import os
import tempfile

import numpy as np
import pytest
from torch.utils.data import DataLoader, default_collate

from benchmarks.conftest import memory_of
from benchmarks.figures import note, once, seconds
from gpusampler import DataSampler, Loader, Packed, Pieces, TokenFiles, Windows, collate_packed
from tests.tokens.megatron import gpt_dataset
from tests.tokens.support import EOS, write_megatron_index

pytestmark = pytest.mark.filterwarnings("ignore:an epoch of")  # at the small size
CONTEXT, ROWS = 4096, 4
OLMO = {"sequence_length": CONTEXT, "pad_token_id": EOS + 1, "eos_token_id": EOS, "vocab_size": EOS + 2}


@functools.cache
def document_lengths(n):
    """Return lengths like those of web pages, with a median of 545 and a mean of 1,000."""
    return np.random.default_rng(0).lognormal(np.log(545), 1.1, n).round().clip(2).astype(np.int64)


@pytest.fixture(scope="module")
def large(scaled):
    """Give the prefix of an index of 10^7 documents. Their tokens are a sparse file."""
    lengths = document_lengths(scaled(10**7))
    with tempfile.TemporaryDirectory() as folder:
        write_megatron_index(f"{folder}/web.idx", lengths)
        with open(f"{folder}/web.bin", "wb") as file:
            file.truncate(2 * lengths.sum())
        yield f"{folder}/web"


@pytest.fixture(scope="module")
def cached(scaled):
    """Give the prefix of 10^5 documents in the page cache, as a Megatron pair and as OLMo's raw `.npy`."""
    lengths = document_lengths(scaled(10**5))
    tokens = np.random.default_rng(1).integers(0, EOS, lengths.sum(), np.uint16)
    tokens[lengths.cumsum() - 1] = EOS
    with tempfile.TemporaryDirectory() as folder:
        write_megatron_index(f"{folder}/web.idx", lengths)
        tokens.tofile(f"{folder}/web.bin")
        os.link(f"{folder}/web.bin", f"{folder}/web.npy")
        yield f"{folder}/web"


def loader_of(cut, files, **options):
    dataset = cut(files, CONTEXT)
    batch_size = Packed(CONTEXT, rows=ROWS) if cut is Pieces else ROWS
    sampler = DataSampler(dataset, batch_size=batch_size, device="cpu", **options)
    return Loader(dataset, sampler, collate_fn=collate_packed)


def first_batch(cut, path, epochs=1, **file_options):
    steps = None if epochs == 1 else epochs * os.path.getsize(f"{path}.bin") // (2 * CONTEXT * ROWS)
    return next(iter(loader_of(cut, TokenFiles(path, **file_options), steps_per_epoch=steps)))


@pytest.mark.parametrize("side", ["native", "Megatron `GPTDataset`"])
@pytest.mark.parametrize("cut", [Pieces, Windows])
def test_first_batch(measure, large, cut, side):
    row = f"First batch of `{cut.__name__}` over 10^7 documents, with no cache"
    if side == "native":
        assert measure(row, side, lambda: first_batch(cut, large))["input_ids"].numel() <= ROWS * CONTEXT
        return

    def build():
        with tempfile.TemporaryDirectory() as cache:
            return gpt_dataset(large, CONTEXT, cache)[0]

    pytest.importorskip("megatron.core.datasets.gpt_dataset")
    assert len(measure(row, side, build, rounds=3, target=4)["tokens"]) == CONTEXT


def test_first_batch_of_many_epochs(benchmark, large, rounds):
    works = [functools.partial(first_batch, Pieces, large, epochs) for epochs in (1, 100)]
    one, hundred = once(benchmark, lambda: seconds(works, rounds(5)))
    note(
        benchmark,
        "Growth of the first batch of `Pieces`, from 1 to 100 epochs",
        hundred / one,
        "x",
        at_most=1.2,
    )


@pytest.mark.parametrize("side", ["native", "OLMo-core `NumpyPackedFSLDataset`"])
def test_first_batch_after_a_scan(measure, cached, side):
    def pack():
        with tempfile.TemporaryDirectory() as cache:
            dataset = olmo.NumpyPackedFSLDataset(f"{cached}.npy", long_doc_strategy="fragment", **OLMO)
            dataset.work_dir = cache
            dataset.prepare()
            return dataset[0]

    if side == "native":
        work = functools.partial(first_batch, Pieces, f"{cached}.npy", dtype="uint16", eos=EOS)
    else:
        olmo, work = pytest.importorskip("olmo_core.data.numpy_dataset"), pack
    row = "First packed batch of 10^8 raw tokens, with a scan for their documents"
    assert measure(row, side, work, rounds=3)["input_ids"].numel() > CONTEXT // 2


def test_windows_of_a_trillion_tokens(benchmark, measure, scaled, tmp_path):
    for number in range(scaled(1000)):
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.write(np.array([7, EOS], np.uint16).tobytes())
            file.truncate(2 * 10**9)

    def start():
        loader = loader_of(Windows, TokenFiles(tmp_path / "*.bin", dtype="uint16", eos=EOS))
        return next(iter(loader)), loader

    row = "First batch of `Windows` over 10^12 tokens in 1,000 sparse files"
    assert measure(row, "native", start, budget=1)[0]["input_ids"].shape == (1, ROWS * CONTEXT)
    note(benchmark, f"{row}: peak memory", memory_of(start)[1] / 1e6, " MB", at_most=100)


def peer_loader(name, prefix, cache):
    """Return a loader of a peer's shuffled windows. Megatron's leaves documents unmarked, which is faster."""
    if name == "Megatron `GPTDataset`":
        pytest.importorskip("megatron.core.datasets.gpt_dataset")
        dataset, collate = gpt_dataset(prefix, CONTEXT, cache), default_collate
    else:
        olmo = pytest.importorskip("olmo_core.data")
        dataset = olmo.NumpyFSLDataset(f"{prefix}.npy", generate_doc_lengths=True, **OLMO)
        collate = olmo.DataCollator(pad_token_id=EOS + 1)
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    return DataLoader(dataset, ROWS, sampler=order, collate_fn=collate, drop_last=True)


@pytest.mark.parametrize("peer", [None, "Megatron `GPTDataset`", "OLMo-core `NumpyFSLDataset`"])
def test_reading(benchmark, cached, scaled, rounds, tmp_path, peer):
    count = scaled(1000)

    def read(loader):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return lambda: collections.deque(itertools.islice(batches, count), 0)

    ways = {
        "`Pieces`": loader_of(Pieces, TokenFiles(cached)),
        "`Windows`": loader_of(Windows, TokenFiles(cached)),
        "`Windows` of raw tokens": loader_of(Windows, TokenFiles(f"{cached}.npy", dtype="uint16", eos=EOS)),
    }
    works = [*map(read, ways.values()), *([read(peer_loader(peer, cached, tmp_path))] if peer else [])]
    times = once(benchmark, lambda: seconds(works, rounds(7)))
    for name, time in zip(ways, times, strict=False):
        if peer is None:
            row = f"{name}: millions of tokens that one worker reads and collates a second"
            note(benchmark, row, count * ROWS * CONTEXT / time / 1e6, at_least=20)
        else:
            target = 1 if "Megatron" in peer else None
            note(benchmark, f"{name}: tokens a second, over {peer}'s", times[-1] / time, "x", at_least=target)


def test_memory_and_documents_cut(benchmark, large, scaled):
    lengths = document_lengths(scaled(10**7))
    resident, _ = once(benchmark, lambda: memory_of(lambda: Pieces(TokenFiles(large), CONTEXT)))
    note(benchmark, "`Pieces` with its `TokenFiles`: bytes a document", resident / len(lengths), at_most=16)
    ends, files = lengths.cumsum(), TokenFiles(large)
    for name, dataset in [("`Pieces`", Pieces(files, CONTEXT)), ("`Windows`", Windows(files, CONTEXT))]:
        cut = dataset._cut.holding(ends - lengths) != dataset._cut.holding(ends - 1)
        note(benchmark, f"{name} of 4,096: documents cut, at a median of 545 tokens", cut.mean(), "%")


def test_documents_that_megatron_cuts(benchmark, cached, tmp_path):
    pytest.importorskip("megatron.core.datasets.gpt_dataset")
    dataset = once(benchmark, lambda: gpt_dataset(cached, CONTEXT, tmp_path))
    documents, offsets = dataset.sample_index.T  # where each sample starts
    share = len(np.unique(documents[offsets > 0])) / len(dataset.document_index)
    note(benchmark, "Megatron's `GPTDataset` of 4,096: documents cut, at that median", share, "%")
