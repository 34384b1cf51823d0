import itertools
import os
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from gpusampler.formats import load_metric
from gpusampler.formats.indexed import IndexedFile, replace_pairs, write_indexed
from tests.formats.helpers import index_bytes, refusal

INTEGERS = [np.uint8, np.int8, np.int16, np.int32, np.int64, np.uint16, np.uint32, np.uint64]
OLD, NEW = [[1], [2, 3]], [[4, 5], [6]]


def rows_of(path):
    file = IndexedFile(path)
    return [row.tolist() for row in np.split(file.values, np.cumsum(file.sizes)[:-1])]


def copies_at_each_change(monkeypatch, folder, work):
    """Run `work`, and return what a kill before each of its renames and deletions would leave of `folder`."""
    copies = []

    def copying(real):
        def call(*args, **options):
            copies.append(shutil.copytree(folder, folder.with_name(str(len(copies)))))
            return real(*args, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        patch.setattr(Path, "unlink", lambda path, missing_ok=False: path.exists() and os.unlink(path))
        work()
    return copies


@pytest.mark.parametrize("dtype", INTEGERS)
def test_we_and_deepspeed_read_each_other(deepspeed_files, tmp_path, dtype):
    rows = [[np.iinfo(dtype).max, 1], [], [np.iinfo(dtype).min], [3, 4, 5]]
    builder = deepspeed_files.MMapIndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    builder.add_items([np.array(row, dtype) for row in rows])
    builder.end_document()
    builder.finalize(str(tmp_path / "theirs.idx"))
    assert rows_of(tmp_path / "theirs") == rows
    assert IndexedFile(tmp_path / "theirs").values.dtype == dtype

    flat = np.array(list(itertools.chain(*rows)), np.dtype(dtype).newbyteorder(">"))
    write_indexed(tmp_path / "ours", flat, [len(row) for row in rows])
    theirs = deepspeed_files.MMapIndexedDataset(str(tmp_path / "ours"), skip_warmup=True)
    assert [theirs[i].tolist() for i in range(len(theirs))] == rows
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


@pytest.mark.parametrize("name", ["v1.2", "v1.2.bin", "v1.2.idx"])
@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_any_spelling_of_the_path(tmp_path, name, kind):
    write_indexed(kind(tmp_path / name), np.array([7, 8, 9], "u2"), [1, 1, 1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["v1.2.bin", "v1.2.idx"]
    assert load_metric(kind(tmp_path / name)).tolist() == [7, 8, 9]
    assert load_metric(kind(tmp_path / name)).dtype == torch.uint16


@pytest.mark.parametrize("sizes", [[3], [1, 2], [0, 0, 3]])
@pytest.mark.parametrize(("code", "dtype", "modes"), [(8, "u2", False), (6, "f8", False), (7, "f4", True)])
def test_megatrons_dtype_codes(write, tmp_path, code, dtype, modes, sizes):
    values = np.array([1, 2, 3], dtype)
    write("m.idx", index_bytes(code, values.itemsize, sizes, modes=modes))
    write("m.bin", values.tobytes())
    file = IndexedFile(tmp_path / "m")
    assert (file.values.dtype, file.values.tolist(), file.sizes.tolist()) == (dtype, [1, 2, 3], sizes)


def test_a_corpus_gives_its_sequence_lengths_even_without_its_tokens(write):
    path = write("corpus_text_document.idx", index_bytes(8, 2, [5, 1, 9]))
    assert load_metric(path).tolist() == [5, 1, 9]
    write("corpus_text_document.bin", bytes(30))
    assert load_metric(path).tolist() == [5, 1, 9]
    assert "row 0 holds 5 values" in refusal(path, "values")
    write("corpus_text_document.bin", bytes(28))
    assert "truncated" in refusal(path)


def test_the_files_and_folders_of_deepspeeds_analyzer(tmp_path):
    for name, values in [("seqlen", [30, 10, 30]), ("rarity", [1, 2, 3])]:
        (tmp_path / name / "worker0_thread0").mkdir(parents=True)
        write_indexed(tmp_path / name / f"{name}_sample_to_metric", values, [1, 1, 1])
        write_indexed(tmp_path / name / "worker0_thread0" / f"{name}_sample_to_metric", [0], [1])
    folder = tmp_path / "seqlen"
    write_indexed(folder / "seqlen_index_to_metric", [10, 30], [1, 1])
    write_indexed(folder / "seqlen_index_to_sample", [1, 0, 2], [1, 2])
    write_indexed(folder / "counts_metric_value", [4, 5, 6], [3])

    assert load_metric(folder).tolist() == load_metric(tmp_path, "seqlen").tolist() == [30, 10, 30]
    assert load_metric(folder / "counts_metric_value").tolist() == [4, 5, 6]
    assert load_metric(folder / "seqlen_index_to_metric", "values").tolist() == [10, 30]
    assert load_metric(folder / "seqlen_sample_to_metric", "lengths").tolist() == [1, 1, 1]
    assert "'rarity', 'seqlen'" in refusal(tmp_path)
    assert "a folder must hold" in refusal(folder / "worker0_thread0")
    for name in ("seqlen_index_to_metric", "seqlen_index_to_sample.idx"):
        assert "load seqlen_sample_to_metric" in refusal(folder / name)


@pytest.mark.parametrize(
    ("position", "patch", "cause"),
    [
        (0, b"TNTIDX", "must start with"),
        (9, b"\2", "version must be 1; found 2"),
        (17, b"\x09", "dtype code"),
        (18, struct.pack("<Q", 2**60), f"truncated: the header claims {2**60} rows"),
        (26, struct.pack("<Q", 2**64 - 1), "truncated"),
        (38, struct.pack("<i", -1), "row 1 has a negative length"),
        (54, struct.pack("<q", 2**40), "row 1 must start at byte 4"),
        (46, struct.pack("<3q", 4, 8, 12), "row 0 must start at byte 0"),
    ],
)
def test_a_damaged_index_says_what_is_wrong(write, position, patch, cause):
    data = bytearray(index_bytes(4, 4, [1, 1, 1]))
    data[position : position + len(patch)] = patch
    write("m.bin", bytes(12))
    assert cause in refusal(write("m.idx", data))


def test_offsets_are_checked_in_every_row_of_a_long_file(tmp_path):
    n = 100_000
    sizes = np.random.default_rng(0).integers(0, 4, n)
    write_indexed(tmp_path / "m", np.arange(sizes.sum()), sizes)
    assert np.array_equal(IndexedFile(tmp_path / "m").sizes, sizes)
    offsets = np.memmap(tmp_path / "m.idx", "<i8", "r+", 34 + 4 * n, n)
    for row in (n - 1, 65536, 32767):
        offsets[row:] += 8
        assert f"row {row} must start" in refusal(tmp_path / "m")


def test_a_missing_half_is_named(write, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.idx"):
        load_metric(write("a.bin", b"1"))
    with pytest.raises(FileNotFoundError, match=r"b\.bin"):
        load_metric(write("b.idx", index_bytes(1, 1, [1])))


def test_writing_to_the_values_leaves_the_file_alone(tmp_path):
    write_indexed(tmp_path / "m", [1, 2], [1, 1])
    load_metric(tmp_path / "m").zero_()
    assert rows_of(tmp_path / "m") == [[1], [2]]


def test_a_pair_with_no_values(tmp_path):
    write_indexed(tmp_path / "m", [], [])
    assert len(IndexedFile(tmp_path / "m")) == IndexedFile(tmp_path / "m").values.size == 0
    assert "no values" in refusal(tmp_path / "m")


@pytest.mark.parametrize(
    ("values", "sizes", "error", "cause"),
    [
        ([1.5], [1], TypeError, "values must be integers"),
        ([[1]], [1], ValueError, "one dimension"),
        ([1], [2, -1], ValueError, "from 0 to"),
        ([1], [2**32 + 1], ValueError, "from 0 to"),
        ([1, 2], [1], ValueError, "add up"),
    ],
)
def test_the_writer_refuses_what_the_format_cannot_hold(tmp_path, values, sizes, error, cause):
    with pytest.raises(error, match=cause):
        write_indexed(tmp_path / "m", values, sizes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", [100, 2000], ids=["in the rows", "in the index"])
def test_running_out_of_space_keeps_the_old_pair(tmp_path, limit):
    write_indexed(tmp_path / "m", [1, 2], [2])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_indexed(tmp_path / "m", np.zeros(1000, "u1"), np.ones(1000, int))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert rows_of(tmp_path / "m") == [[1, 2]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.bin", "m.idx"]


def test_a_kill_at_any_rename_leaves_no_index_of_other_rows(tmp_path, monkeypatch):
    # The two .bin files have one length, so that a mixed pair would pass every check of sizes.
    live = tmp_path / "live"
    live.mkdir()
    write_indexed(live / "m", [1, 2, 3], [1, 2])
    copies = copies_at_each_change(monkeypatch, live, lambda: write_indexed(live / "m", [4, 5, 6], [2, 1]))
    found = [rows_of(folder / "m") if (folder / "m.idx").exists() else None for folder in [*copies, live]]
    assert found == [OLD, None, None, NEW]


def replace_both(folder, rows):
    pair = list(itertools.chain(*rows)), [len(row) for row in rows]
    replace_pairs(folder, [(name, *pair) for name in ("m_sample_to_metric", "other")])


def read_both(folder):
    """Return the rows that both pairs must have, and check what a reader that knows no `.ready` would see."""
    rows = rows_of(folder / "m_sample_to_metric")
    assert rows_of(folder / "other") == rows
    plain = shutil.copytree(folder, folder.with_name("plain"), ignore=shutil.ignore_patterns(".*", "*.new"))
    visible = [rows_of(index) for index in plain.glob("*.idx")]
    assert visible in ([OLD] * len(visible), [NEW] * len(visible), [[[7]]] * len(visible))
    shutil.rmtree(plain)
    return rows


def test_a_kill_while_pairs_are_replaced_leaves_all_old_or_all_new(tmp_path, monkeypatch):
    replace_both(live := tmp_path / "live", OLD)
    copies = copies_at_each_change(monkeypatch, live, lambda: replace_both(live, NEW))
    assert [rows for rows, _ in itertools.groupby(map(read_both, copies))] == [OLD, NEW]


@pytest.mark.parametrize("steps", range(11))
def test_what_a_killed_version_0_1_left_is_read_and_replaced(tmp_path, monkeypatch, steps):
    folder = tmp_path / "m"
    replace_both(folder, OLD)
    replace_both(ready := folder / ".ready", NEW)
    stems = [(ready / name, folder / name) for name in ("m_sample_to_metric", "other")]
    moves = []  # That version's, from `.ready` to names that end in `.new`, and from those into place.
    for source, stem in stems:
        moves += [
            (os.link, f"{source}.bin", f"{stem}.bin.new"),
            (os.replace, f"{source}.idx", f"{stem}.idx.new"),
        ]
    moves += [(os.unlink, f"{stem}.idx") for _, stem in stems]
    moves += [
        (os.replace, f"{stem}.{end}.new", f"{stem}.{end}") for _, stem in stems for end in ("bin", "idx")
    ]
    for function, *paths in moves[:steps]:
        function(*paths)

    assert load_metric(folder / "m_sample_to_metric", "lengths").tolist() == [2, 1]
    copies = copies_at_each_change(monkeypatch, folder, lambda: replace_both(folder, [[7]]))
    assert [rows for rows, _ in itertools.groupby(map(read_both, copies))] == [NEW, [[7]]]
    assert sorted(path.suffix for path in folder.iterdir()) == [".bin", ".bin", ".idx", ".idx"]
