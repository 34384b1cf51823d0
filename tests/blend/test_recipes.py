"""The recipes of docs/how-it-works.md, followed as a contributor would: all else must come with them."""

import collections
import sys
import types

import numpy as np
import pytest

from gpusampler import DataSampler, Packed, Source
from tests.blend.support import endless, saved
from tests.samplers.support import flat, take
from tests.test_docs import BLOCK, ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LABELS, LENGTHS = np.arange(60) ** 2 % 17, np.arange(60) * 7 % 11 + 1


@pytest.fixture
def page(backend, monkeypatch):
    module = types.ModuleType("recipes")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for _, language, code in BLOCK.findall((ROOT / "docs" / "how-it-works.md").read_text(encoding="utf-8")):
        if language == "python":
            exec(code, vars(module))
    return module


def test_new_items_get_blends_ranks_resume_and_takeovers(page):
    def make(exclude=(), **options):
        sources = [Source(60, labels=LABELS, exclude=list(exclude)), Source(4, labels=list("xyxy"))]
        return DataSampler(sources, [3, 1], batch_size=page.Whole(), **options)

    whole = [set(np.flatnonzero(LABELS == label)) for label in set(LABELS)]  # noqa: SIM300
    batches = take(endless(make(grad_accum_steps=2)), 12)
    assert collections.Counter(min(batch) // 60 for batch in batches) == {0: 9, 1: 3}
    assert sorted(map(sorted, whole)) == sorted(sorted(batch) for batch in batches if min(batch) < 60)

    take(old := make(grad_accum_steps=2), 4)
    resumed = make(rank=1, world_size=2)
    resumed.load_state_dict(saved(old))
    assert take(endless(resumed), 4) == batches[5::2]

    unseen = {index for index in flat(batches[4:]) if index < 60}
    new = make([min(unseen)], grad_accum_steps=2).continue_from(old)
    assert {index for index in flat(take(endless(new), 8)) if index < 60} == unseen - {min(unseen)}


def test_a_new_deal_gets_rules_ranks_resume_and_questions(page):
    def make(rank, backwards=True):
        source = Source(60, lengths=LENGTHS)
        sampler = DataSampler(source, batch_size=Packed(24), rank=rank, world_size=2, grad_accum_steps=2)
        sampler._deal = page.Backwards(2, 2) if backwards else sampler._deal
        return sampler

    usual, dealt = (
        [b for pair in zip(make(0, x), make(1, x), strict=True) for b in pair] for x in (False, True)
    )
    assert dealt == [batch for step in range(0, len(usual), 4) for batch in usual[step : step + 4][::-1]]
    assert make(0).batch_at(1).tolist() == flat(dealt[4:8])
    assert make(0).steps_of(dealt[9][0], 3) == [2]

    take(old := make(1), 3)
    (resumed := make(1)).load_state_dict(saved(old))
    assert list(resumed) == dealt[7::2]
    with pytest.raises(ValueError, match="dealt as 'backwards'"):
        make(1, backwards=False).load_state_dict(saved(old))
