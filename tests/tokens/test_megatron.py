"""The pretraining guide's recipe for Megatron's own datasets, run as it stands."""

import itertools
import re

import pytest
import torch

from gpusampler import TokenFiles, Windows
from tests.processes import ROOT
from tests.tokens.megatron import TOKENIZER
from tests.tokens.support import EOS, make_documents, write_megatron


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_gpt_datasets_are_blended_and_none_of_their_samples_comes_twice(tmp_path):
    pytest.importorskip("megatron.core.datasets.gpt_dataset")
    documents = make_documents(1000)
    for name, part in [("web", documents[:700]), ("code", documents[700:])]:
        write_megatron(tmp_path / f"{name}_text_document.bin", part)
    page = (ROOT / "docs" / "pretraining.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"test_megatron.py -->\n```python\n(.*?)```", page, re.DOTALL)
    exec(recipe, names := {"tokenizer": TOKENIZER})

    assert len(names["corpora"]["web"]) == len(Windows(TokenFiles("web_text_document"), 65, overlap=1))
    batches = list(itertools.islice(names["loader"], 50))
    assert {batch["labels"].shape for batch in batches} == {(4, 64)}
    tokens = torch.cat([batch["tokens"] for batch in batches])
    tokens = tokens[tokens != EOS]
    assert len(tokens.unique()) == len(tokens)
    assert (tokens < documents[700][0]).float().mean() == pytest.approx(0.7, abs=0.01)
