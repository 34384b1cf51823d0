"""`gpusampler preview --tokens`."""

from pathlib import Path

import pytest

from gpusampler import DataSampler, Packed, Pieces, TokenFiles, Windows, preview
from tests.tokens.support import EOS, flat, make_documents, write_megatron, write_raw

WEB, CODE = make_documents(600), make_documents(100, 90)


@pytest.fixture(autouse=True)
def _files(cli):
    write_raw(Path("web0.bin"), WEB[:200]), write_raw(Path("web1.bin"), WEB[200:])
    write_megatron(Path("code.bin"), CODE)


@pytest.mark.parametrize(("cut", "batch_size"), [(Pieces, Packed(64, rows=2)), (Windows, 2)])
def test_the_command_prints_what_python_does(cli, cut, batch_size):
    arguments = f"--tokens web0.bin web1* --tokens code --shares 1 3 --dtype uint16 --eos {EOS} --steps 500"
    outcome = cli(
        "preview",
        *arguments.split(),
        f"--{cut.__name__.lower()}=64",
        "--batch-size=2",
        "--world-size=3",
        "--balance=2",
    )
    sources = {
        "web0.bin and 1 more": cut(TokenFiles("web*", dtype="uint16", eos=EOS), 64),
        "code": cut(TokenFiles("code"), 64),
    }
    expected = preview(
        DataSampler(sources, [1, 3], batch_size=batch_size, rank=0, world_size=3, balance=2), 500
    )
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out.endswith(f"\n\n{expected}\n")
    tokens, long = len(flat(CODE)), sum(len(document) > 64 for document in CODE)
    facts = {
        Pieces: f"{100 + long} pieces from 100 documents, of which {long}.0% are cut",
        Windows: f"{tokens // 64} windows",
    }
    assert outcome.out.splitlines()[1].endswith(f" of {tokens:,} tokens: {facts[cut]}")


@pytest.mark.parametrize(
    ("code", "text", "arguments"),
    [
        (2, "give either", "--tokens code --deepspeed ds.json"),
        (2, "--pieces needs --tokens", "--deepspeed ds.json --pieces 8"),
        (2, "either --pieces or --windows", "--tokens code"),
        (2, "either --pieces or --windows", "--tokens code --pieces 8 --windows 8"),
        (2, "a weight for each --tokens; found 2", "--tokens code --pieces 8 --shares 1 2"),
        (2, "each corpus once; found code again", "--tokens code --tokens code --pieces 8"),
        (2, "--weights does not apply to --tokens", "--tokens code --pieces 8 --weights w.npy"),
        (1, "web0.bin: it has no header", "--tokens web* --windows 8"),
        (1, "maths*: no file matches", "--tokens maths* --windows 8"),
    ],
)
def test_mistakes_get_one_line(refused, code, text, arguments):
    refused(code, text, "preview", "--batch-size=1", *arguments.split())
