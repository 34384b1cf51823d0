"""`Pieces` and `Windows` against lists cut by hand, and what they tell a `Source`."""

import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from gpusampler import Pieces, TokenFiles, Windows, collate_packed
from gpusampler.tokens import pieces as pieces_module
from tests.tokens.support import (
    EOS,
    flat,
    make_documents,
    tokens_of,
    write_datatrove,
    write_llmc,
    write_megatron,
    write_megatron_index,
    write_raw,
)

KINDS = ["index", "eos", "bos", "lists", "Hugging Face"]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(pieces_module, "_CHUNK", 7)


def corpus(kind):
    """Return documents as lists, and as a dataset of that kind. Datasets keep their empty documents."""
    documents = make_documents(30, bos=EOS if kind == "bos" else None)
    if kind in ("lists", "Hugging Face"):
        documents = [[], *documents[:6], [], [], *documents[6:], []]
        if kind == "lists":
            return documents, documents
        return documents, pytest.importorskip("datasets").Dataset.from_dict({"input_ids": documents})
    for number, shard in enumerate([documents[:11], documents[11:12], documents[12:]]):
        (write_megatron if kind == "index" else write_llmc)(Path(f"{number}.bin"), shard)
    return documents, TokenFiles("*.bin", **({} if kind == "index" else {kind: EOS}))


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_are_the_documents_cut_at_multiples(kind):
    documents, dataset = corpus(kind)
    for most in (3, 8, 16, 100, 2**40):
        cuts = [
            (d, each[i : i + most]) for d, each in enumerate(documents) for i in range(0, len(each), most)
        ]
        expected, pieces = [piece for _, piece in cuts], Pieces(dataset, most)
        assert tokens_of(pieces) == expected
        assert pieces.document_ids().tolist() == [document for document, _ in cuts]
        assert pieces._lengths.tolist() == [len(piece) for piece in expected]

        cut = pickle.loads(pickle.dumps(pieces._cut))
        owners = [number for number, piece in enumerate(expected) for _ in piece]
        assert (cut.text, cut.tokens) == (f"Pieces({most})", len(owners))
        assert cut.holding(np.arange(len(owners) + 2)).tolist() == [*owners, -1, -1]
        assert cut.starts(np.arange(len(pieces))).tolist() == [owners.index(i) for i in range(len(pieces))]
    assert pieces[-1]["input_ids"].dtype == pieces.document_ids().dtype == torch.int64
    with pytest.raises(IndexError):
        pieces[len(pieces)]


@pytest.mark.parametrize("kind", KINDS)
def test_windows_are_the_documents_end_to_end(kind, monkeypatch):
    monkeypatch.delattr(TokenFiles, "_scan")
    documents, dataset = corpus(kind)
    tokens, places = flat(documents), flat(range(len(document)) for document in documents)
    for length, overlap in [(7, 0), (8, 1), (64, 0), (64, 30), (len(tokens), 0)]:
        starts = range(0, len(tokens) - length + 1, length - overlap)
        windows = Windows(dataset, length, overlap=overlap)
        assert tokens_of(windows) == [tokens[start : start + length] for start in starts]
        assert tokens_of(windows, "position_ids") == [
            [min(i, places[start + i]) for i in range(length)] for start in starts
        ]
        cut = pickle.loads(pickle.dumps(windows._cut))
        owners = [number for number in range(len(starts)) for _ in range(length - overlap)]
        assert (cut.text, cut.tokens, windows._lengths) == (
            f"Windows({length}, {overlap})",
            len(tokens),
            length,
        )
        assert cut.holding(np.arange(len(tokens))).tolist() == owners + [-1] * (len(tokens) - len(owners))
        assert cut.starts(np.arange(len(windows))).tolist() == list(starts)


def test_without_an_index_or_a_delimiter_only_a_file_starts_a_document():
    write_raw(Path("0.bin"), [[1, 2, 3, 4, 5]]), write_raw(Path("1.bin"), [[6, 7, 8, 9]])
    windows = Windows(TokenFiles("*.bin", dtype="uint16"), 4)
    assert tokens_of(windows) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert tokens_of(windows, "position_ids") == [[0, 1, 2, 3], [0, 0, 1, 2]]


@pytest.mark.parametrize("style", [None, "torch", "numpy"])
def test_a_hugging_face_dataset_is_cut_with_its_labels_and_masks(style):
    rows = {
        "input_ids": [[1, 2], [], [3, 4, 5, 6, 7]],
        "labels": [[-100, 2], [], [-100, -100, -100, 6, 7]],
        "completion_mask": [[0, 1], [], [0, 0, 0, 1, 1]],
        "text": ["ab", "", "hello"],
        "words": [["a", "b"], [], list("hello")],
        "score": [1, 2, 3],
    }
    dataset = pytest.importorskip("datasets").Dataset.from_dict(rows).select([2, 1, 0]).with_format(style)
    pieces, windows = Pieces(dataset, 3), Windows(dataset, 3)
    assert tokens_of(pieces) == [[3, 4, 5], [6, 7], [1, 2]]
    assert tokens_of(pieces, "labels") == [[-100, -100, -100], [6, 7], [-100, 2]]
    assert tokens_of(pieces, "completion_mask") == [[0, 0, 0], [1, 1], [0, 1]]
    assert (pieces[1]["text"], len(pieces[1]["words"]), pieces[1]["score"]) == ("hello", 5, 3)
    assert {key: value.tolist() for key, value in windows[1].items()} == {
        "input_ids": [6, 7, 1],
        "labels": [6, 7, -100],
        "completion_mask": [1, 1, 0],
        "position_ids": [0, 1, 0],
    }


def test_lengths_spare_a_dataset_its_reading_and_are_checked_as_it_is_read():
    pieces = Pieces([{"input_ids": np.array([1, 2, 3], np.uint16)}, None, [4, 5]], 2, lengths=[3, 0, 1])
    assert tokens_of(Subset(pieces, [0, 1])) == [[1, 2], [3]]
    with pytest.raises(ValueError, match="lengths says that document 2 has 1 tokens; found 2"):
        pieces[2]


@pytest.mark.parametrize(
    ("error", "text", "make"),
    [
        (
            TypeError,
            r"TokenFiles\(paths\), or a map-style dataset .* found str",
            lambda _: Pieces("a.bin", 4),
        ),
        (TypeError, r"input_ids; found the keys \['text'\]", lambda _: Pieces([{"text": "hello"}], 4)),
        (TypeError, "document 1 must be a flat list of tokens", lambda _: Windows([[1], "hello"], 1)),
        (TypeError, "document 0 must be a flat list of tokens", lambda _: Pieces([torch.ones(1, 5)], 4)),
        (ValueError, "each of the 1 documents; found 2", lambda _: Pieces([[1]], 4, lengths=[1, 1])),
        (ValueError, "give lengths to TokenFiles", lambda files: Pieces(files, 4, lengths=[3])),
        (ValueError, "max_length must be from 1", lambda files: Pieces(files, 0)),
        (ValueError, "overlap must be from 0 to 1; found 2", lambda files: Windows(files, 2, overlap=2)),
        (ValueError, "at most the 3 tokens of the documents; found 4", lambda files: Windows(files, 4)),
    ],
)
def test_bad_input_is_refused(error, text, make):
    with pytest.raises(error, match=text):
        make(TokenFiles(write_megatron(Path("a.bin"), [[1, 2, 3]])))


@pytest.mark.parametrize(("cut", "pinned"), [(Pieces, "9f68949523a145e5"), (Windows, "8bd2f5cb7f5ee59f")])
def test_a_digest_follows_the_tokens_and_not_the_paths_or_what_is_appended(cut, pinned):
    documents = make_documents(30)
    tokens = len(flat(documents[:20]))

    def digest(*shards, length=8, at=tokens, write=write_megatron, suffix=".bin"):
        folder = Path(str(len(os.listdir())))
        folder.mkdir()
        paths = [write(folder / f"{number}{suffix}", shard) for number, shard in enumerate(shards)]
        return cut(TokenFiles(paths), length)._cut.digest(at)

    first, second, third = documents[:10], documents[10:20], documents[20:]
    assert digest(first, second) == pinned  # States hold it, so it must never change.
    assert digest(first, [], second, third, length=5, write=write_datatrove, suffix=".ds") == pinned
    assert digest(first, second + third) == digest(first) == digest(first, second, at=tokens - 1) == ""
    changed = [[1, *second[0][1:]], *second[1:]]
    moved = [second[0][:-1], second[0][-1:] + second[1], *second[2:]]
    assert len({pinned, digest(second, first), digest(first + second), digest(first, changed)}) == 4
    assert (digest(first, moved) == pinned) == (cut is Windows)  # whose samples do not depend on documents


@pytest.mark.parametrize("cut", [Pieces, Windows])
def test_a_datasets_digest_follows_its_lengths(cut):
    def digest(*lengths):
        return cut([[1] * length for length in lengths], 2)._cut.digest(7)

    assert digest(3, 4) == digest(3, 4, 0, 5) == "3cddab95d2124b9c" != digest(4, 3)
    assert digest(3, 5) == digest(3) == ""


def held_by(make):
    tracemalloc.start()
    try:
        return make(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_pieces_keep_under_16_bytes_a_document_and_windows_nothing(monkeypatch):
    monkeypatch.setattr(pieces_module, "_CHUNK", 4096)
    write_megatron_index("a.idx", np.full(100_000, 50_000))
    for name in ("a.bin", "raw.bin"):
        with open(name, "wb") as file:  # sparse, and with more tokens than 32 bits count
            file.seek(10**10 - 4)
            file.write(np.array([8, 9], "<u2").tobytes())
    pieces, held = held_by(lambda: Pieces(TokenFiles("a"), 4096))
    assert (len(pieces), pieces[-1]["input_ids"][-2:].tolist()) == (1_300_000, [8, 9])
    assert held < 13 * 100_000
    windows, held = held_by(lambda: Windows(TokenFiles("raw.bin", dtype="uint16"), 2))
    assert (len(windows), windows[-1]["input_ids"].tolist()) == (25 * 10**8, [8, 9])
    assert held < 20_000


@pytest.mark.parametrize(("key", "own"), [("labels", [-100, -100, 3]), ("assistant_masks", [0, 0, 1])])
def test_a_window_keeps_the_labels_or_mask_that_only_some_documents_have(key, own):
    documents = [[7, 8], {"input_ids": [1, 2, 3], key: own}, {"input_ids": [4, 5], key: None}]
    assert collate_packed([Windows(documents, 7)[0]])["labels"].tolist() == [
        [-100, 8, -100, -100, 3, -100, 5]
    ]


@pytest.mark.parametrize("cut", [Pieces, Windows])
@pytest.mark.parametrize("key", ["labels", "completion_mask"])
def test_labels_or_a_mask_of_another_length_are_refused(cut, key):
    with pytest.raises(ValueError, match=f"document 0 .* {key} for each of its 3 tokens; found 2"):
        cut([{"input_ids": [1, 2, 3], key: [0, 1]}], 2)[0]


def test_a_window_keeps_the_starts_within_a_row_that_was_packed_already():
    windows = Windows(
        [{"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 2, 0, 1]}, [6, 7, 8]], 6, overlap=4
    )
    assert tokens_of(windows, "position_ids") == [[0, 1, 2, 0, 1, 0], [0, 0, 1, 0, 1, 2]]


def test_a_delimiter_starts_no_document_in_a_file_that_has_an_index():
    windows = Windows(TokenFiles(write_megatron(Path("a.bin"), [[1, EOS, 2], [3]]), eos=EOS), 4)
    assert tokens_of(windows, "position_ids") == [[0, 1, 2, 0]]


def test_lengths_and_counts_of_pieces_may_outgrow_16_bits():
    files = TokenFiles(write_megatron(Path("a.bin"), [[1] * 2**15, [2] * 3]))
    assert files._lengths.tolist() == Pieces(files, 2**15)._lengths.tolist() == [2**15, 3]
    pieces = Pieces(files, 1)
    assert (len(pieces), pieces[2**15]["input_ids"].tolist()) == (2**15 + 3, [2])


def test_a_digest_sees_one_bound_move_among_thousands():
    def digest(*first):
        return Pieces([None] * 3000, 4, lengths=[*first, *[2] * 2998])._cut.digest(6000)

    assert "" != digest(2, 2) != digest(1, 3) != ""
