"""`collate_packed`, beside Transformers' own collator and through its models."""

import itertools

import numpy as np
import pytest
import torch

from gpusampler import Pieces, TokenFiles, Windows, collate_packed
from tests.tokens.support import flat, write_llmc, write_megatron, write_raw


def plain(batch):
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch.items()}


def test_documents_start_with_each_sample_and_at_each_position_0():
    tokens = torch.tensor([1, 2, 3, 4])
    samples = [
        {"input_ids": tokens, "position_ids": torch.tensor([7, 8, 0, 1])},
        {"input_ids": []},
        {"input_ids": np.array([5, 6, 7], np.uint16), "completion_mask": [0, 0, 1], "text": "abc"},
        {
            "input_ids": [8, 9, 10],
            "labels": [8, 90, 100],
            "assistant_masks": [1, 1, 0],
            "attention_mask": [1] * 3,
        },
    ]
    assert plain(collate_packed(samples)) == {
        "input_ids": [[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]],
        "labels": [[-100, 2, -100, 4, -100, -100, 7, -100, 90, -100]],
        "position_ids": [[0, 1, 0, 1, 0, 1, 2, 0, 1, 2]],
        "cu_seq_lens_q": [0, 2, 4, 7, 10],
        "cu_seq_lens_k": [0, 2, 4, 7, 10],
        "max_length_q": 3,
        "max_length_k": 3,
    }
    assert tokens.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("error", "text", "samples"),
    [
        (TypeError, "a list of dicts with input_ids", []),
        (TypeError, "a list of dicts with input_ids", [{"tokens": [1]}]),
        (TypeError, "a list of dicts with input_ids", {"input_ids": [1]}),
        (ValueError, "at least one token", [{"input_ids": []}]),
        (ValueError, r"input_ids must be flat.* shape \[1, 2\]", [{"input_ids": [[1, 2]]}]),
        (
            ValueError,
            r"labels must be flat.* there are 2; found shape \[\]",
            [{"input_ids": [1, 2], "labels": 1}],
        ),
        (ValueError, "must not be padded", [{"input_ids": [1, 0], "attention_mask": [1, 0]}]),
    ],
)
def test_bad_samples_are_refused(error, text, samples):
    with pytest.raises(error, match=text):
        collate_packed(samples)


@pytest.mark.slow
def test_it_gives_what_transformers_own_collator_does():
    transformers = pytest.importorskip("transformers")
    samples = [{"input_ids": torch.arange(length) + length} for length in (5, 1, 9, 3)]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    torch.testing.assert_close(collate_packed(samples), theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_batch_has_the_loss_and_gradient_of_its_documents_one_at_a_time(attention, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights, so that attention matters to the loss.
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.5, use_cache=False, **sizes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    def gradient(loss):
        return loss, torch.autograd.grad(loss, model.model.embed_tokens.weight)

    def apart(texts):
        rows = [torch.tensor([text]) for text in texts if len(text) > 1]
        total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
        return gradient(total / sum(row.numel() - 1 for row in rows))

    random = np.random.default_rng(0)
    documents = [[1, *random.integers(2, 64, length).tolist(), 0] for length in (3, 15, 0, 9, 30, 4)]
    owned = [(number, token) for number, document in enumerate(documents) for token in document]
    pieces = [document[i : i + 16] for document in documents for i in range(0, len(document), 16)]
    windows = [
        [token for _, token in part]
        for start in (48, 0, 24)
        for _, part in itertools.groupby(owned[start : start + 24], lambda pair: pair[0])
    ]
    expected = {"pieces": apart(pieces), "windows": apart(windows)}
    for files in (
        TokenFiles(write_megatron(tmp_path / "a.bin", documents)),
        TokenFiles(write_raw(tmp_path / "b.bin", documents), dtype="uint16", eos=0),
        TokenFiles(write_llmc(tmp_path / "c.bin", documents), bos=1),
    ):
        for name, samples in [
            ("pieces", list(Pieces(files, 16))),
            ("windows", [Windows(files, 24)[i] for i in (2, 0, 1)]),
        ]:
            found = gradient(model(**collate_packed(samples)).loss)
            torch.testing.assert_close(found, expected[name], rtol=1e-4, atol=1e-5)
    assert not torch.isclose(apart([flat(windows)])[0], expected["windows"][0], rtol=1e-3)
