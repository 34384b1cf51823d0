"""Files that the real tools wrote.

`written/` holds what `write_all` made with megatron-core 0.16.1, datatrove 0.10.1 and ai2-olmo-core 3.0.0.
Where those are installed, they write the files again.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from gpusampler import TokenFiles
from tests.tokens.support import flat, tokens_of

WRITTEN = Path(__file__).parent / "written"
NARROW = [[464, 3290, 13, 50256], [65535, 50256], [], [0, 1, 2, 40, 41, 42, 43, 50256], [50256]]
WIDE = [[128000, 791, 5679, 128001], [], [70000, 0, 65536, 13, 128001]]


def write_all(folder):
    olmo = pytest.importorskip("olmo_core.data.utils")
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    datatrove = pytest.importorskip("datatrove.pipeline.tokens.tokenizer")
    for_megatron = pytest.importorskip("datatrove.pipeline.tokens.megatron_tokenizer")
    for name, documents, width in [("narrow", NARROW, 2), ("wide", WIDE, 4)]:
        builder = indexed.IndexedDatasetBuilder(
            f"{folder}/megatron_{name}.bin", {2: np.uint16, 4: np.int32}[width]
        )
        for document in documents:
            builder.add_document(torch.tensor(document), [len(document)])
        builder.finalize(f"{folder}/megatron_{name}.idx")

        options = {"tokenizer_name_or_path": "gpt2", "save_final_metadata": True, "save_loss_metadata": True}
        plain = datatrove.TokenizedFile(str(folder), f"datatrove_{name}.ds", token_size=width, **options)
        paired = for_megatron.MegatronTokenizedFile(str(folder), f"nemo_{name}", token_size=width)
        for document in documents:
            plain.write(document, np.ones(len(document)))
            paired.write(document)
        plain.close()
        paired.close()
        olmo.write_array_to_disk(np.array(flat(documents), f"u{width}"), folder / f"olmo_{name}.npy")


@pytest.mark.parametrize(("name", "documents"), [("narrow", NARROW), ("wide", WIDE)])
@pytest.mark.parametrize(
    "paths",
    ["megatron_{}", "megatron_{}.idx", "nemo_{}.bin", "datatrove_{}.ds", "datatrove_{}*", "olmo_{}.npy"],
)
def test_the_documents_are_those_written(paths, name, documents):
    raw = {"dtype": {"narrow": "uint16", "wide": "uint32"}[name], "eos": documents[0][-1]}
    files = TokenFiles(WRITTEN / paths.format(name), **(raw if "olmo" in paths else {}))
    assert tokens_of(files) == [document for document in documents if document]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_tools_still_write_these_files(tmp_path):
    write_all(tmp_path)
    written, kept = (
        {path.name: path.read_bytes() for path in each.iterdir()} for each in (tmp_path, WRITTEN)
    )
    assert written == kept
