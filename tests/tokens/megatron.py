"""Megatron's own dataset, as its pretraining script builds it with the default flags."""

import types

import numpy as np

from tests.tokens.support import EOS

TOKENIZER = types.SimpleNamespace(eod=EOS, vocab_size=EOS + 1, unique_identifiers={})
"""All that a dataset asks of a tokenizer."""


def gpt_dataset(prefix, length, cache):
    """Return one epoch of a `.bin`/`.idx` pair, without the attention mask that fused kernels do not need."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=length,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=str(cache),
        tokenizer=TOKENIZER,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    documents = GPTDataset.build_low_level_dataset(str(prefix), config)
    return GPTDataset(
        documents, str(prefix), np.arange(len(documents), dtype=np.int32), None, Split.train, config
    )
