"""`TokenFiles`: each format, many files, workers, and what is refused."""

import gzip
import itertools
import os
import pickle
import re
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gpusampler import Pieces, TokenFiles, Windows
from gpusampler.tokens import files as files_module
from tests.tokens.support import (
    EOS,
    flat,
    make_documents,
    tokens_of,
    write_datatrove,
    write_llmc,
    write_megatron,
    write_npy,
    write_raw,
)

FORMATS = {
    "megatron": (write_megatron, ".bin", {}),
    "llm.c": (write_llmc, ".bin", {"bos": EOS}),
    "nanoGPT": (write_raw, ".bin", {"dtype": "uint16", "eos": EOS}),
    "OLMo": (write_raw, ".npy", {"dtype": "uint16", "eos": EOS}),
    "NumPy": (write_npy, ".npy", {"eos": EOS}),
    "datatrove": (write_datatrove, ".ds", {}),
}
DOCUMENTS = make_documents(30)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(files_module, "_CHUNK", 64)  # so that a scan crosses chunks


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_its_documents_in_the_order_of_the_numbers(name, wide):
    write, suffix, options = FORMATS[name]
    documents = make_documents(36, bos=options.get("bos"))
    dtype = "<u2" if not wide else "<i4" if name == "megatron" else "<u4"
    if wide:
        documents[0].insert(1, 2**20)
        options = {**options, "dtype": np.uint32} if "dtype" in options else options
    for number in range(12):
        Path(f"part{number // 6 + 9}").mkdir(exist_ok=True)
        shard = [[], *documents[3 * number : 3 * number + 3], []]
        write(Path(f"part{number // 6 + 9}/shard_{2 * number}{suffix}"), shard, dtype)
    write(Path(f"part9/shard_3{suffix}"), [], dtype)
    for paths in (f"*/*{suffix}", "**/*", Path().glob("*/*"), ["part9/*", Path("part10/*")]):
        files = TokenFiles(paths, **options)
        assert tokens_of(files) == documents
    assert files._lengths.tolist() == [len(document) for document in documents]
    assert (list(files[0]), files[0]["input_ids"].dtype) == (["input_ids"], torch.int64)
    assert files[-1]["input_ids"].tolist() == files[torch.tensor(35)]["input_ids"].tolist() == documents[-1]
    assert len(list(files)) == 36


@pytest.mark.filterwarnings("ignore:.*it has no index, unlike")
def test_a_list_keeps_its_order_and_may_mix_formats():
    parts = [DOCUMENTS[:10], DOCUMENTS[10:20], [[1, EOS, 2], *DOCUMENTS[20:]]]  # an index outranks eos
    paths = [
        write_raw(Path("c [1].bin"), parts[0], "<u4"),
        write_llmc(Path("b.bin"), parts[1]),
        write_megatron(Path("a.bin"), parts[2], "<i4"),
    ]
    files = TokenFiles(paths, dtype=torch.uint32, eos=EOS)
    os.chdir("..")
    positions = flat(range(len(document)) for document in flat(parts))
    assert tokens_of(Windows(files, len(positions)), "position_ids") == [positions]
    assert tokens_of(files) == flat(parts)


@pytest.mark.filterwarnings("ignore:.*It is taken as one document")
@pytest.mark.parametrize("key", ["eos", "bos"])
def test_shards_that_cut_documents_lose_no_token(key):
    tokens = flat(make_documents(20, **{key: 0}))[2:-2]
    shards = [tokens[:60], *(tokens[start : start + 13] for start in range(60, len(tokens), 13))]
    for number, shard in enumerate(shards):
        write_llmc(Path(f"{number}.bin"), [shard])
    pattern = r"0?x*" if key == "bos" else r"x*0?"
    texts = ["".join("x" if token else "0" for token in shard) for shard in shards]
    lengths = [len(found) for text in texts for found in re.findall(pattern, text) if found]
    with pytest.warns(UserWarning, match=rf"\d+.bin: {key}=0 never occurs in its 13 tokens"):
        documents = tokens_of(TokenFiles("*.bin", **{key: 0}))
    assert flat(documents) == tokens
    assert [len(document) for document in documents] == lengths


@pytest.mark.filterwarnings("ignore:.*it has no index, unlike")
def test_lengths_take_the_place_of_an_index_or_a_scan():
    tokens = list(range(24))
    write_megatron(Path("0.bin"), [tokens[:10]]), write_raw(Path("1.bin"), [tokens[10:]])
    np.save("lengths.npy", [5, 0, 15, 4])
    for lengths in ([5, 0, 15, 4], torch.tensor([5.0, 15, 4]), "lengths.npy"):
        files = TokenFiles("*.bin", dtype="u2", lengths=lengths)
        assert tokens_of(files) == [tokens[:5], tokens[5:20], tokens[20:]]
    assert tokens_of(Windows(files, 24), "position_ids") == [[*range(5), *range(15), *range(4)]]
    np.save("rows.npy", np.arange(24, dtype=">i8").reshape(3, 8))
    assert tokens_of(TokenFiles("rows.npy", lengths=8)) == [tokens[:8], tokens[8:16], tokens[16:]]


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_thousands_of_files_under_a_low_limit_on_open_files(context):
    documents = make_documents(2000, 8)
    for number, document in enumerate(documents):
        write_raw(Path(f"{number}.bin"), [document])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 120, limits[1]))
    try:
        files = TokenFiles("*.bin", dtype="uint16", eos=EOS)
        both = Pieces(files, 8) + Windows(files, 50)
        here = tokens_of(both)
        loader = DataLoader(both, 1000, num_workers=1, collate_fn=tokens_of, multiprocessing_context=context)
        assert flat(loader) == here
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert here[:2000] == documents


def test_a_pickle_holds_no_tokens_and_needs_no_second_scan(monkeypatch):
    write_raw(Path("a.bin"), [[7] * 50 + [EOS], [7] * 50_000])
    pieces = Pieces(TokenFiles("a.bin", dtype="uint16", eos=EOS), 40_000)
    expected = tokens_of(pieces)
    monkeypatch.delattr(TokenFiles, "_scan")
    assert len(pickled := pickle.dumps(pieces)) < 2000
    assert tokens_of(pickle.loads(pickled)) == expected


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_cut_short_is_named(name):
    write, suffix, options = FORMATS[name]
    path = write(Path(f"shard{suffix}"), make_documents(5, bos=options.get("bos")))
    whole = path.read_bytes()
    # Raw tokens say nothing of their number, so only half a token shows.
    sizes = (
        [len(whole) - 1, 9] if "dtype" in options else [len(whole) - 1, len(whole) - 2, len(whole) // 2, 9]
    )
    for size in sizes:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"shard{suffix}: truncated"):
            TokenFiles(path, **options)


def test_half_of_a_wide_datatrove_file_does_not_pass_for_a_narrow_one():
    path = write_datatrove(Path("a.ds"), DOCUMENTS, "<u4")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ValueError, match=r"a.ds: truncated"):
        TokenFiles(path, dtype="uint32")
    with pytest.warns(UserWarning, match="every second token is below 4"):
        TokenFiles(path)
    Path("a.ds.metadata").write_bytes(b"\xef\xbb\xbfsome/tokenizer|4\r\n650\r\n650 T")
    with pytest.raises(ValueError, match=r"a.ds: truncated"):
        TokenFiles(path)


@pytest.mark.parametrize(
    ("write", "name", "index"), [(write_megatron, "a.bin", "a.idx"), (write_datatrove, "a.ds", "a.ds.index")]
)
def test_an_index_that_does_not_fit_its_data_is_named(write, name, index):
    write(Path(name), DOCUMENTS)
    write_raw(Path(name), [*DOCUMENTS, [1]])
    with pytest.raises(
        ValueError, match=rf"{name}: (does not match its index|longer than its header or index)"
    ):
        TokenFiles(name)
    write(Path(name), DOCUMENTS)
    whole = Path(index).read_bytes()
    Path(index).write_bytes(whole[:-3])
    with pytest.raises(ValueError, match=rf"{index}(:| is) truncated"):
        TokenFiles(name)
    Path(index).write_bytes(whole[:160] + b"\x01" + bytes(7) + whole[168:])
    with pytest.raises(ValueError, match=rf"{index}(:| is) damaged"):
        TokenFiles(name)


def test_a_file_that_changes_under_a_dataset_is_named():
    path = write_megatron(Path("a.bin"), DOCUMENTS)
    files = TokenFiles(path)
    os.truncate(path, 100)
    with pytest.raises(ValueError, match=r"a.bin: it has been cut short"):
        files[29]
    with pytest.raises(ValueError, match=r"a.bin: it had \d+ bytes when the dataset was built; found 100"):
        pickle.loads(pickle.dumps(files))[0]
    assert tokens_of(TokenFiles(write_megatron(path, DOCUMENTS[::-1]))) == DOCUMENTS[::-1]


def test_a_delimiter_that_never_occurs_is_named():
    write_raw(Path("0.bin"), [[5, 6, EOS]]), write_raw(Path("1.bin"), [[5] * 100])
    with pytest.raises(ValueError, match=r"0.bin: eos=2 never occurs in its 3 tokens of uint16"):
        TokenFiles("*.bin", dtype="uint16", eos=2)
    with pytest.raises(ValueError, match=r"1.bin: eos=50256 never occurs in its 100 tokens"):
        len(TokenFiles("*.bin", dtype="uint16", eos=EOS))
    with pytest.warns(UserWarning, match=r"1.bin: bos=100000 never occurs in its first 64 tokens"):
        files = TokenFiles("1.bin", dtype="uint16", bos=100_000)
    assert len(Windows(files, 10)) == 10
    with pytest.raises(ValueError, match=r"1.bin: bos=100000 never occurs in its 100 tokens"):
        Pieces(files, 10)


def test_a_dtype_that_looks_wrong_gets_a_warning():
    with pytest.warns(UserWarning, match=r"a.npy: every second token is below 4"):
        TokenFiles(write_raw(Path("a.npy"), DOCUMENTS, "<u4"), dtype="uint16")
    with pytest.warns(UserWarning, match=r"b.bin: it says that it holds uint16, so dtype=uint32 is not"):
        assert tokens_of(TokenFiles(write_megatron(Path("b.bin"), DOCUMENTS), dtype="uint32")) == DOCUMENTS


RAW = {"dtype": "uint16", "eos": EOS}


@pytest.mark.parametrize(
    ("error", "text", "paths", "options"),
    [
        (FileNotFoundError, r"web/\*.bin: no file matches this pattern", "web/*.bin", {}),
        (FileNotFoundError, "web.bin: no such file", ["raw.bin", "web.bin"], RAW),
        (FileNotFoundError, "lone.bin: no such file", "lone", {}),
        (ValueError, "raw.bin: it has no header, and there is no raw.idx beside it, so dtype", "raw.bin", {}),
        (ValueError, "raw.bin: it has no index, so eos, bos or lengths", "raw.bin", {"dtype": "uint16"}),
        (ValueError, "it is a folder; name its token files with a pattern", ".", RAW),
        (ValueError, "several kinds, such as 'raw.bin', 'raw.bin.gz'", "raw*", RAW),
        (ValueError, r"each file once; found .*raw.bin 2 times", ["raw.bin", "./r*.bin"], RAW),
        (ValueError, "raw.bin.gz: it must hold plain tokens, but is compressed", "raw.bin.gz", RAW),
        (ValueError, "pointer.bin: .* Git LFS pointer", "pointer.bin", RAW),
        (ValueError, "tensor.bin: .* torch.save", "tensor.bin", RAW),
        (ValueError, "floats.npy: tokens must be ints; found float64", "floats.npy", {"eos": 0}),
        (ValueError, "floats.bin: tokens must be ints; found float64", "floats.bin", {}),
        (ValueError, "columns.npy: the array must be stored row by row", "columns.npy", {"lengths": 3}),
        (ValueError, "objects.npy: .* not a NumPy array of tokens", "objects.npy", {"lengths": 1}),
        (ValueError, "version.bin: llm.c's header of 20240520 must have version 1", "version.bin", {}),
        (ValueError, "empty.bin: it holds no tokens", "empty.bin", RAW),
        (ValueError, "paths must not be empty", [], {}),
        (TypeError, "paths must be a path, a pattern or a list of those; found 7", 7, {}),
        (TypeError, "dtype must be a type of ints", "raw.bin", {"dtype": "float16"}),
        (TypeError, "dtype must be a type of ints", "raw.bin", {"dtype": "short int"}),
        (TypeError, "eos must be an int", "raw.bin", {**RAW, "eos": "</s>"}),
        (ValueError, "only one of eos, bos and lengths; found eos and bos", "raw.bin", {**RAW, "bos": 1}),
        (
            ValueError,
            "add up to the 4 tokens of .*raw.bin; found 5",
            "raw.bin",
            {"dtype": "u2", "lengths": [5]},
        ),
        (
            ValueError,
            "add up to the 4 tokens of .*raw.bin; found 6",
            "raw.bin",
            {"dtype": "u2", "lengths": 3},
        ),
        (ValueError, "from 0; found -1 at index 1", "raw.bin", {"dtype": "u2", "lengths": [5, -1]}),
        (ValueError, "from 0; found 2.5 at index 0", "raw.bin", {"dtype": "u2", "lengths": [2.5, 2]}),
    ],
)
def test_bad_input_is_refused_with_its_cause(error, text, paths, options):
    raw = write_raw(Path("raw.bin"), [[1, 2, 3, EOS]]).read_bytes()
    Path("raw.bin.gz").write_bytes(gzip.compress(raw))
    Path("pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("empty.bin").touch()
    torch.save(torch.arange(4), "tensor.bin")
    np.save("floats.npy", np.zeros(4)), np.save("columns.npy", np.arange(6).reshape(3, 2).T)
    np.save("objects.npy", np.array([[1], [2, 3]], object))
    write_megatron(Path("floats.bin"), [[1, 2], [3]], "<f8")
    write_megatron(Path("lone.bin"), [[1]]).unlink()
    Path("version.bin").write_bytes(np.array([20240520, 2, *itertools.repeat(0, 254)], "<i4").tobytes())
    with pytest.raises(error, match=text):
        len(TokenFiles(paths, **options))


def test_an_index_decides_though_the_first_tokens_spell_a_magic():
    documents = [[0x8B1F, 0x0108, 5]]  # as gzip begins
    assert tokens_of(TokenFiles(write_megatron(Path("a.bin"), documents))) == documents


def test_a_shard_that_has_lost_its_index_gets_a_warning():
    for name in ("0.bin", "1.bin"):
        write_megatron(Path(name), [[1, 2, 3]])
    os.remove("1.idx")
    with pytest.warns(UserWarning, match="1.bin: it has no index, unlike the files beside it"):
        TokenFiles("*.bin", dtype="uint16")


def test_a_dict_of_paths_is_refused_since_its_weights_would_be_lost():
    with pytest.raises(TypeError, match="paths must be a path, a pattern or a list"):
        TokenFiles({write_megatron(Path("a.bin"), [[1]]): 0.5})


def test_folders_come_in_the_order_of_their_numbers_before_files_do():
    for token, name in enumerate(["2/5.bin", "2/10.bin", "10/1.bin"], 1):
        Path(name).parent.mkdir(exist_ok=True)
        write_megatron(Path(name), [[token]])
    assert tokens_of(TokenFiles("*/*.bin")) == [[1], [2], [3]]
