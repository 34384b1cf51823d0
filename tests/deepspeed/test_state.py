"""Saving and loading the drop-in sampler: its own states, DeepSpeed's, damaged ones and pinned ones."""

import copy
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.deepspeed.fuzzing import damaged
from tests.deepspeed.sampler_examples import (
    LENGTHS,
    WAVES,
    N,
    build,
    files,
    flat,
    rich,
    take,
    together,
    wave,
)

PINNED = json.loads(Path(__file__).with_name("sampler_states.json").read_text())
with_and_without_feedback = pytest.mark.parametrize("feedback", [False, True], ids=["fixed", "custom"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def make(folder):
    configs = {feedback: rich(folder, feedback, clusters=folder / "clusters") for feedback in (False, True)}

    def make(feedback=False, batch=4, accumulation=2, **options):
        functions = WAVES if feedback else None
        return build(configs[feedback], N, batch, accumulation=accumulation, functions=functions, **options)

    return make


def deepspeeds(**changes):
    """Return a state as DeepSpeed's sampler has it after 13 micro-batches of 4, two a step."""
    difficulties = {"rarity": 50, "length": 24, "cut": 16}
    state = {"batch": [9, 8, 7, 6], "consumed_samples": 48, "curriculum_step": 7}
    return state | {"current_difficulties": difficulties, "data_cluster_paths": ["gone"]} | changes


@pytest.mark.slow
@with_and_without_feedback
def test_resume_is_exact_through_reshuffles_and_writes_no_cluster_files(make, folder, backend, feedback):
    unbroken, batches, states = make(feedback), [], []
    for _ in range(110):
        states.append(json.loads(json.dumps(unbroken.state_dict())))
        batches += take(unbroken, 1)
    used = make(feedback)
    iterator = iter(used)
    for done in (0, 1, 2, 69, 17, 49, 50, 51, 30):
        for sampler, resumed in ((fresh := make(feedback), fresh), (used, iterator)):
            sampler.load_state_dict(states[done])
            assert sampler.state_dict() == states[done]
            assert take(resumed, 40) == batches[done : done + 40]
            assert sampler.state_dict() == states[done + 40]
    assert not (folder / "clusters").exists()


@with_and_without_feedback
def test_resume_on_another_world_size(make, backend, feedback):
    expected = flat(take(make(feedback), 60))
    before = [make(feedback, 2, rank=rank, ranks=2) for rank in range(2)]
    seen = flat(together(before, 22))
    assert before[0].state_dict() == before[1].state_dict()
    after = [make(feedback, 2, 1, rank=rank, ranks=4) for rank in range(4)]
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    assert seen + flat(together(after, 19)) == expected


def test_a_state_is_a_plain_copy_with_deepspeeds_keys(make):
    sampler, buffer = make(), io.BytesIO()
    take(sampler, 13)
    state = sampler.state_dict()
    assert (state["consumed_samples"], state["curriculum_step"]) == (52, 7)
    assert state["current_difficulties"] == deepspeeds()["current_difficulties"]
    torch.save(state, buffer)
    state["current_difficulties"].clear()
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=True) == sampler.state_dict()
    assert len(json.dumps(sampler.state_dict())) < 800


def test_seed_epochs_paths_and_order_of_metrics_need_not_match(folder, tmp_path):
    sampler, unbroken = build(rich(folder, epochs=1), N, 4), take(build(rich(folder), N, 4), 60)
    batches, config = list(sampler), rich(tmp_path, epochs=2, seed=99)
    curriculum = config["data_sampling"]["curriculum_learning"]
    curriculum["curriculum_metrics"] = dict(reversed(curriculum["curriculum_metrics"].items()))
    longer = build(config, N, 4)
    longer.load_state_dict(sampler.state_dict())
    assert batches + list(longer) == unbroken


def test_a_begun_step_and_a_finished_run_are_restored(folder):
    sampler, resumed = (build(rich(folder, epochs=1), N, 7, drop_last=False) for _ in range(2))
    batch = sampler.get_next_global_batch()
    resumed.load_state_dict(sampler.state_dict())
    assert (resumed.curriculum_step, resumed.batch) == (1, batch)
    list(sampler)
    resumed.load_state_dict(sampler.state_dict())
    assert (resumed.consumed_samples, list(resumed)) == (N, [])


def test_a_custom_function_is_not_asked_again_about_saved_steps(make):
    sampler, resumed, calls = make(True), make(True), []
    take(sampler, 41)
    resumed.set_custom_curriculum_learning_schedule({"length": lambda step: calls.append(step) or wave(step)})
    resumed.load_state_dict(sampler.state_dict())
    assert take(resumed, 30) == take(sampler, 30)
    assert calls == [22, 23, 24, 25]


@pytest.mark.slow
@with_and_without_feedback
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
def test_a_copy_carries_on_alike(make, backend, feedback, clone):
    sampler = make(feedback)
    take(sampler, 7)
    assert take(clone(sampler), 60) == take(sampler, 60)


def test_a_state_of_other_data_or_settings_is_refused(make, tmp_path):
    sampler = make()
    take(sampler, 3)

    def refusal(other):
        with pytest.raises(ValueError, match="state") as error:
            other.load_state_dict(sampler.state_dict())
        assert other.consumed_samples == 0
        return str(error.value)

    assert "batch_size=4 would fit" in refusal(make(batch=3))
    assert "save between steps" in refusal(make(batch=8, accumulation=1))
    assert "length by value: custom from 0 to 60" in refusal(make(True))
    config = rich(tmp_path)
    for values in (LENGTHS[::-1], LENGTHS + 1):  # another order, and the same order with other values
        files(tmp_path, "length", values)
        assert "data is" in refusal(build(config, N, 4, accumulation=2))


@with_and_without_feedback
def test_deepspeeds_state_carries_on_on_any_world_size(make, backend, feedback):
    ranks = [make(feedback, 1, 4, rank=rank, ranks=2) for rank in range(2)]
    for sampler in ranks:
        with pytest.warns(UserWarning, match="at step 7, .* already seen may come again$") as caught:
            sampler.load_state_dict(deepspeeds())
        assert caught[0].filename == __file__
        assert (sampler.curriculum_step, sampler.consumed_samples, sampler.batch) == (7, 52, [9, 8, 7, 6])
        assert sampler.current_difficulties == deepspeeds()["current_difficulties"]
    assert together(ranks, 1) == [[9, 8]]
    resumed = make(feedback, 2, 4)
    resumed.load_state_dict(ranks[0].state_dict())
    rest = together(ranks, 41)
    assert (rest[0], ranks[0].curriculum_step) == ([7, 6], 17)
    assert take(resumed, 41) == rest


def test_deepspeeds_short_batch_is_filled_up_and_other_difficulties_are_reported(make):
    sampler, other = make(), {"rarity": 50, "length": 24, "cut": 8}
    with pytest.warns(UserWarning, match=r"'cut': 8.* but this config gives .*'cut': 16"):
        sampler.load_state_dict(deepspeeds(batch=[9, 8, 7], current_difficulties=other))
    batch = next(iter(sampler))
    assert (batch[:3], len(batch), sampler.consumed_samples) == ([9, 8, 7], 4, 56)


@with_and_without_feedback
def test_deepspeeds_state_from_before_the_first_step_starts_afresh(make, feedback):
    sampler = make(feedback)
    first = take(sampler, 60)
    sampler.load_state_dict(deepspeeds(batch=[], curriculum_step=0, current_difficulties={}))
    assert take(sampler, 60) == first


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch": [N]}, r"state\['batch'\]\[0\] must be from 0 to 119; found 120"),
        ({"batch": [0] * 9}, "at most 8 ids"),
        ({"current_difficulties": {"other": 1}}, r"the config's metrics, \['cut', 'length', 'rarity'\]"),
    ],
)
def test_deepspeeds_state_of_another_run_is_refused(make, changes, message):
    with pytest.raises(ValueError, match=message):
        make().load_state_dict(deepspeeds(**changes))


@pytest.mark.parametrize("name", PINNED)
def test_a_pinned_state_loads_and_continues_with_its_indices(make, backend, name):
    case = PINNED[name]
    sampler = make(case["feedback"])
    sampler.load_state_dict(case["state"])
    assert sampler.state_dict() == case["state"]
    assert flat(take(sampler, 40)) == [int(index) for index in case["next"].split()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this state is from DeepSpeed")
@settings(max_examples=120)
@given(data=st.data(), name=st.sampled_from(list(PINNED)), theirs=st.booleans())
def test_any_damaged_state_loads_or_is_refused_with_nothing_changed(make, backend, data, name, theirs):
    case = PINNED[name]
    sampler = make(case["feedback"])
    sampler.load_state_dict(case["state"])
    try:
        sampler.load_state_dict(damaged(data, deepspeeds() if theirs else case["state"]))
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        assert all(len(batch) == 4 and set(batch) <= set(range(N)) for batch in take(sampler, 4))
        make(case["feedback"]).load_state_dict(sampler.state_dict())
        return
    assert "state" in message or "difficulty" in message
    assert sampler.state_dict() == case["state"]
    assert flat(take(sampler, 4)) == [int(index) for index in case["next"].split()[:16]]
