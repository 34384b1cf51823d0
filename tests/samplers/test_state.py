import copy
import io
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpusampler import CurriculumSampler, Discrete, DistributedRandomSampler, Linear, Metric, MixtureSampler
from tests.samplers.support import ALL, STEPPED, VALUES, WEIGHTS, WITH_BLENDS, epochs, flat, interleave, take

each_kind = pytest.mark.parametrize("kind", ALL)
pytestmark = pytest.mark.usefixtures("backend")


def plain(state):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in state.items()}


@each_kind
def test_state_is_small_plain_data_with_fixed_keys(kind):
    sampler = ALL[kind]()
    fresh = sampler.state_dict()
    take(sampler, 7)
    state = sampler.state_dict()
    assert list(state) == list(fresh)
    assert fresh["position"] == 0
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    assert plain(torch.load(buffer, weights_only=True)) == plain(state)
    if kind != "priority":
        assert json.loads(json.dumps(state)) == state
        assert len(json.dumps(state)) < 500


@each_kind
@pytest.mark.parametrize("stop", [0, 1, 7, 9])
def test_a_resumed_sampler_goes_on_exactly(kind, stop):
    seed = {} if kind == "in order" else {"seed": 2**64 - 1}
    sampler, resumed = ALL[kind](**seed), ALL[kind]()
    running = iter(sampler)
    take(running, stop)
    resumed.load_state_dict(sampler.state_dict())
    assert plain(resumed.state_dict()) == plain(sampler.state_dict())
    assert epochs(resumed, 3) == [*running, *epochs(sampler, 2)]


def test_stop_at_37_of_100():
    sampler, resumed = DistributedRandomSampler(100), DistributedRandomSampler(100)
    first = take(sampler, 37)
    resumed.load_state_dict(sampler.state_dict())
    assert first + list(resumed) == list(DistributedRandomSampler(100))


@each_kind
def test_state_is_equal_on_all_ranks_and_loads_on_another_world_size(kind):
    before = [ALL[kind](2, rank) for rank in range(2)]
    head = interleave([take(sampler, 6) for sampler in before])
    assert plain(before[0].state_dict()) == plain(before[1].state_dict())
    after = [ALL[kind](3, rank) for rank in range(3)]
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    assert head + interleave([epochs(sampler, 2) for sampler in after]) == flat(epochs(ALL[kind](), 2))


@pytest.mark.parametrize("kind", STEPPED)
def test_accumulation_can_be_traded_for_ranks_only_between_steps(kind):
    sampler, other = STEPPED[kind](batch_size=4, grad_accum_steps=3), STEPPED[kind]()
    running = iter(sampler)
    take(running, 4)
    with pytest.raises(ValueError, match=r"4 samples into a step.*micro-batches of 12"):
        other.load_state_dict(sampler.state_dict())
    same = STEPPED[kind](batch_size=4, grad_accum_steps=3)
    same.load_state_dict(sampler.state_dict())
    assert take(same, 2) == take(running, 2)
    other.load_state_dict(sampler.state_dict())
    assert flat(other) == flat(running)


def curriculum(values=VALUES, schedule=None, by="value", **options):
    return CurriculumSampler(
        Metric(values, schedule or Linear(5, 49, 14), by=by), **{"batch_size": 12, **options}
    )


@pytest.mark.parametrize(
    ("saved", "here", "message"),
    [
        (
            curriculum,
            lambda: curriculum(VALUES[::-1]),
            "data is '[0-9a-f]{16}' in the state and '[0-9a-f]{16}' here",
        ),
        (curriculum, lambda: curriculum(VALUES[:-1]), "samples is 120 in the state and 119 here"),
        (
            curriculum,
            lambda: curriculum(schedule=Linear(5, 49, 15)),
            r"Linear\(5, 49, 14.* Linear\(5, 49, 15",
        ),
        (curriculum, lambda: curriculum(by="percentile"), "by value.* by percentile"),
        (curriculum, lambda: curriculum(weights=WEIGHTS), "data is"),
        (
            curriculum,
            lambda: curriculum(unseen_first=True),
            "unseen_first is False in the state and True here",
        ),
        (curriculum, lambda: curriculum(steps_per_epoch=3), "steps_per_epoch is 10 in the state and 3 here"),
        (
            curriculum,
            lambda: curriculum(rank=0, world_size=4),
            "global_batch is 12 .* 48 here.*batch_size=3 would fit",
        ),
        (curriculum, lambda: curriculum(rank=0, world_size=5), "no batch_size gives a global batch of 12"),
        (curriculum, ALL["mixture"], "must come from a mixture sampler; found one from 'curriculum'"),
        (
            lambda: curriculum(schedule=Discrete([*range(99), 200], range(1, 100))),
            lambda: curriculum(schedule=Discrete([*range(99), 300], range(1, 100))),
            "metrics is",
        ),
        (ALL["shuffle"], ALL["weighted"], "data is '' in the state"),
        (ALL["shuffle"], lambda: ALL["shuffle"](num_draws=5), "draws is 120 in the state and 5 here"),
        (
            ALL["mixture"],
            lambda: MixtureSampler([10, 80, 30], [2, 1, 2], batch_size=12),
            r"2.0, 1.0, 1.0.*2.0, 1.0, 2.0",
        ),
        (ALL["mixture"], lambda: MixtureSampler([10, 30, 80], [2, 1, 1], batch_size=12), "sizes is"),
        (
            ALL["mixture"],
            lambda: ALL["mixture"](temperature=2),
            "temperature is 1.0 in the state and 2.0 here",
        ),
    ],
)
def test_a_state_from_something_else_is_refused(saved, here, message):
    with pytest.raises(ValueError, match=message):
        here().load_state_dict(saved().state_dict())


def test_the_order_of_metrics_and_the_width_of_ints_are_not_configuration():
    a, b = Metric(VALUES, Linear(5, 49, 14)), Metric(WEIGHTS, Linear(50, 100, 3), by="percentile")
    sampler = CurriculumSampler({"a": a, "b": b}, batch_size=12)
    other = CurriculumSampler({"b": b, "a": Metric(VALUES.astype("u1"), Linear(5, 49, 14))}, batch_size=12)
    assert sampler.state_dict() == other.state_dict()
    assert list(sampler) == list(other)


@pytest.mark.parametrize("key", ["version", "stream"])
def test_a_state_from_a_later_release_is_refused(key):
    with pytest.raises(ValueError, match=f"state has {key} 2.*upgrade"):
        curriculum().load_state_dict({**curriculum().state_dict(), key: 2})


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 130)
    | st.sampled_from(
        [2**62, 2**64, 10**400, math.nan, math.inf, 0.5, "", "x", torch.ones(2), torch.full((120,), -1.0)]
    ),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.slow
@each_kind
@settings(max_examples=60)
@given(data=st.data())
def test_a_corrupt_state_is_refused_whole_or_gives_valid_indices(kind, data):
    source, sampler = ALL[kind](), ALL[kind]()
    take(source, 6)
    state = source.state_dict()
    key = data.draw(st.sampled_from(list(state)))
    state[key] = data.draw(JUNK)
    if data.draw(st.integers(0, 9)) == 0:
        del state[key]
    try:
        sampler.load_state_dict(state)
    except (ValueError, TypeError):
        assert list(sampler) == list(ALL[kind]())
    else:
        assert all(0 <= index < 120 for index in flat(sampler))


@pytest.mark.parametrize("kind", WITH_BLENDS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
def test_a_copy_has_the_same_state_and_then_its_own(kind, duplicate):
    sampler = WITH_BLENDS[kind]()
    take(sampler, 4)
    other = duplicate(sampler)
    assert plain(other.state_dict()) == plain(sampler.state_dict())
    assert epochs(other, 2) == epochs(sampler, 2)


@each_kind
def test_states_saved_by_version_1_go_on_exactly(kind):
    saved = json.loads((Path(__file__).parent / "saved" / "version1.json").read_text())[kind]
    state = saved["state"]
    if kind == "priority":
        state["weights"] = torch.tensor(state["weights"], dtype=torch.float64)
    sampler = ALL[kind]()
    sampler.load_state_dict(state)
    assert flat(epochs(sampler, 2)) == saved["then"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "unseen_first", "weights", "mixture"])
@settings(max_examples=25)
@given(
    answers=st.lists(st.lists(st.sampled_from([9, 30, 49]), min_size=9, max_size=9), min_size=2, max_size=2),
    saved_at=st.integers(0, 5),
    drawn_on=st.integers(0, 4),
)
@example(answers=[[9, 30, 49, 49, 49, 49, 49, 49, 49], [9] * 9], saved_at=5, drawn_on=1)
def test_after_a_rollback_feedback_may_answer_otherwise(mode, answers, saved_at, drawn_on):
    def make():
        if mode == "mixture":
            return MixtureSampler([50, 70], lambda step: [now[step] - 9, 1], batch_size=14)
        options = {"unseen_first": mode == "unseen_first", "weights": WEIGHTS if mode == "weights" else None}
        return curriculum(schedule=lambda step: now[step], batch_size=14, **options)

    now = answers[0]
    sampler, fresh = make(), make()
    running = iter(sampler)
    take(running, saved_at)
    state = sampler.state_dict()
    take(running, drawn_on)
    now = answers[1]
    sampler.load_state_dict(state)
    fresh.load_state_dict(state)
    assert list(sampler) == list(fresh)
