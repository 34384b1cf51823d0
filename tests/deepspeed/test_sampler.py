"""The drop-in sampler on its own, above all where DeepSpeed's goes wrong."""

import collections
import subprocess
import sys

import numpy as np
import pytest
from torch.utils.data import DataLoader

from gpusampler.runtime.placement import Placement
from tests.deepspeed.sampler_examples import (
    LENGTHS,
    METRICS,
    WAVES,
    N,
    build,
    custom,
    discrete,
    files,
    flat,
    ramp,
    rich,
    section,
    take,
    together,
    truncation,
)
from tests.processes import ROOT


def plain(epochs):
    return {"data_sampling": {"num_epochs": epochs}}


@pytest.mark.parametrize("drop_last", [True, False])
def test_batches_are_full_from_a_smaller_pool(tmp_path, backend, drop_last):
    config = section({"m": files(tmp_path, "m", range(20)) | discrete([2], [])})
    batches = take(build(config, 20, 8, drop_last=drop_last), 3)
    assert np.shape(batches) == (3, 8)
    assert collections.Counter(flat(batches)) == {0: 8, 1: 8, 2: 8}


def test_an_epoch_has_no_extra_batch(tmp_path, backend):
    sampler = build(section({"m": files(tmp_path, "m", range(8)) | discrete([7], [])}, epochs=1), 8, 4)
    batches = list(sampler)
    assert (len(batches), len(sampler), sampler.total_samples, sampler.consumed_samples) == (2, 8, 8, 8)
    assert sorted(flat(batches)) == list(range(8))
    assert list(sampler) == []


def test_an_empty_pool_names_metric_difficulty_and_smallest_value(tmp_path, backend):
    config = section({"m": files(tmp_path, "m", [12, 30]) | ramp(8, 30, 100, 8)})
    with pytest.raises(ValueError, match=r"at step 1,.* 'm' has difficulty 8, and its smallest value is 12"):
        build(config, 2, 2)


@pytest.mark.parametrize("feedback", [False, True])
def test_metrics_with_nothing_in_common_are_both_named(tmp_path, backend, feedback):
    metrics = {
        "up": files(tmp_path, "up", [10, 20, 30, 40])
        | (custom(0, 50) if feedback else discrete([40, 10], [2])),
        "down": files(tmp_path, "down", [4, 3, 2, 1], "percentile") | discrete([1], [], most=2),
    }
    functions = {"up": lambda step: 40 if step < 3 else 10} if feedback else None
    message = r"at step 3,.*'down' has difficulty 1 of 2, so it admits 2 .*'up' has difficulty 10, and its"
    with pytest.raises(ValueError, match=message):
        take(build(section(metrics), 4, 2, functions=functions), 3)


@pytest.mark.parametrize(
    ("n", "sizes"), [(10, [1, 3, 5, 10, 10]), (99, [1, 25, 50, 99, 99]), (250, [2, 50, 100, 198, 250])]
)
def test_percentiles_of_few_and_many_samples(tmp_path, backend, n, sizes):
    schedule = discrete([1, 25, 50, 99, 100], [1, 2, 3, 4], most=100)
    config = section({"m": files(tmp_path, "m", range(n), "percentile") | schedule})
    assert list(map(set, take(build(config, n, 3 * n), 5))) == [set(range(size)) for size in sizes]


def test_a_custom_schedule_that_falls_gives_each_step_its_own_pool(tmp_path, backend):
    config = section({"m": files(tmp_path, "m", range(100)) | custom(0, 99)})
    sampler = build(config, 100, 300, functions={"m": lambda step: [9, 49, 19, 59][step - 1]})
    for size, batch in zip([10, 50, 20, 60], sampler, strict=False):
        assert collections.Counter(batch) == dict.fromkeys(range(size), 300 // size)
        assert sum(sampler.data_cluster_sizes) == size


def test_a_changing_single_cluster_metric_adds_no_samples(tmp_path, backend):
    share = files(tmp_path, "m", range(105), "percentile") | ramp(50, 100, 2, 50)
    sampler = build(section({"m": share, "cut": truncation() | ramp(8, 64, 8, 8)}), 105, 105)
    assert [sorted(batch) for batch in take(sampler, 9)[1:]] == [list(range(105))] * 8
    assert sampler.data_cluster_sizes == [50, 55]
    assert sampler.current_difficulties == {"m": 100, "cut": 64}


@pytest.mark.parametrize("metrics", [None, {}, {"cut": truncation() | ramp(8, 64, 8, 8)}])
def test_with_nothing_to_filter_each_epoch_is_a_shuffle(backend, metrics):
    config = plain(4) if metrics is None else section(metrics, epochs=4)
    epochs = np.reshape(list(build(config, 25, 4)), (4, 25)).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(25))] * 4
    assert len({*map(tuple, epochs), tuple(range(25))}) == 5


def test_a_disabled_curriculum_opens_no_files():
    config = section({"m": {"index_to_sample_path": "nowhere"}})
    config["data_sampling"]["curriculum_learning"]["enabled"] = False
    assert sorted(next(iter(build(config, 5, 5)))) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("feedback", [False, True])
def test_ranks_take_contiguous_slices_of_one_stream(tmp_path, backend, feedback):
    config, functions = rich(tmp_path, feedback), WAVES if feedback else None
    ranks = [build(config, N, 2, rank=r, ranks=3, accumulation=2, functions=functions) for r in range(3)]
    assert flat(together(ranks, 80)) == flat(take(build(config, N, 12, functions=functions), 40))
    assert [each.get_start_end_idx() for each in ranks] == [(0, 2), (2, 4), (4, 6)]


@pytest.mark.parametrize(
    ("n", "drop_last", "last", "consumed"),
    [(17, True, [4, 4, 4], 12), (17, False, [2, 1, 2], 17), (13, False, [1, 1, 1], 13)],
)
def test_the_final_partial_micro_batch(backend, n, drop_last, last, consumed):
    ranks = [build(plain(1), n, 4, rank=r, ranks=3, drop_last=drop_last) for r in range(3)]
    batches = [list(each) for each in ranks]
    assert [len(each[-1]) for each in batches] == last
    assert len(set(flat(flat(batches)))) == consumed
    assert [(each.consumed_samples, list(each)) for each in ranks] == [(consumed, [])] * 3


@pytest.mark.parametrize(("drop_last", "count"), [(True, 200), (False, 202)])
@pytest.mark.parametrize("feedback", [False, True])
def test_a_run_that_ends_inside_a_step_is_whole(tmp_path, backend, feedback, drop_last, count):
    schedule = custom(4, 200) if feedback else ramp(4, 40, 9, 4)
    config = section({"m": files(tmp_path, "m", range(101)) | schedule}, epochs=2)
    functions = {"m": lambda step: 10 + step * 13 % 30} if feedback else None
    first, second = (
        build(config, 101, 4, accumulation=3, functions=functions, drop_last=drop_last) for _ in range(2)
    )
    assert len(flat(first)) == count
    state = first.state_dict()
    assert (state["consumed_samples"], state["curriculum_step"]) == (count, 17)
    assert state["current_difficulties"] == {"m": 21 if feedback else 40}
    second.load_state_dict(state)
    assert list(second) == []
    assert second.state_dict() == state


def test_a_samplers_scheduler_refuses_another_schedule(tmp_path):
    sampler = build(section({"m": files(tmp_path, "m", range(20)) | discrete([2], [], most=19)}), 20, 3)
    scheduler = sampler.curriculum_schedulers["m"]
    scheduler.set_state(scheduler.get_state())
    with pytest.raises(ValueError, match=rf"the schedule that the sampler draws by.*edit {METRICS}\.m "):
        scheduler.set_state(discrete([9], [], most=19) | {"current_difficulty": 9})
    assert scheduler.get_difficulty(1) == max(next(iter(sampler))) == 2


@pytest.mark.slow
def test_all_iterators_share_one_position(tmp_path, backend):
    expected, sampler = take(build(rich(tmp_path), N, 50), 30), build(rich(tmp_path), N, 50)
    first, second = iter(sampler), iter(sampler)
    assert flat([next(first), next(second), next(iter(sampler))] for _ in range(10)) == expected


def test_attributes_follow_the_latest_micro_batch(tmp_path, backend):
    config = section({"m": files(tmp_path, "m", range(40)) | ramp(0, 40, 4, 10)})
    sampler = build(config, 40, 3, ranks=2, accumulation=2)

    def seen():
        scheduler = sampler.curriculum_schedulers["m"]
        counts = sampler.consumed_samples, sampler.curriculum_step, scheduler.get_current_difficulty()
        return *counts, sampler.current_difficulties, sampler.data_cluster_sizes

    assert (sampler.global_batch_size, sampler.backend, sampler.device) == (12, backend.name, backend.device)
    assert [seen(), *(seen() for _ in zip(range(3), sampler, strict=False))] == [
        (0, 0, 0, {}, []),
        (6, 1, 10, {"m": 10}, [11]),
        (12, 1, 10, {"m": 10}, [11]),
        (18, 2, 20, {"m": 20}, [11, 10]),
    ]


def test_get_next_global_batch_begins_a_step(tmp_path, backend):
    expected, sampler = take(build(rich(tmp_path), N, 8), 4), build(rich(tmp_path), N, 4, accumulation=2)
    batches = iter(sampler)
    assert sampler.batch == []
    assert sampler.get_next_global_batch() == sampler.batch == expected[0]
    assert sampler.get_next_global_batch() == expected[1]
    assert (next(batches), sampler.batch, sampler.curriculum_step) == (expected[1][:4], expected[1][4:], 2)
    sampler.get_next_global_batch()
    assert flat(take(batches, 4)) == expected[2] + expected[3]


def test_a_custom_function_is_called_once_a_step_when_its_batch_is_fetched(tmp_path, backend):
    calls = []
    sampler = build(rich(tmp_path, True), N, 2, accumulation=2)
    with pytest.raises(RuntimeError, match=f"{METRICS}.length.schedule_type is 'custom', but no function"):
        next(iter(sampler))
    with pytest.warns(UserWarning, match=r"'lenght' is ignored: .* are \['length'\]"):
        sampler.set_custom_curriculum_learning_schedule({"lenght": abs})
    sampler.set_custom_curriculum_learning_schedule({"length": lambda step: calls.append(step) or 20 * step})
    assert [len(calls) for _ in zip(range(9), sampler, strict=False)] == [1, 1, 2, 2, 3, 3, 3, 3, 3]
    assert calls == [1, 2, 3]


def test_a_refused_custom_difficulty_loses_nothing(tmp_path, backend):
    config, answers = section({"m": files(tmp_path, "m", range(9)) | custom(0, 9)}), iter([2, -1, 5, 5])
    sampler = build(config, 9, 4, functions={"m": lambda step: next(answers)})
    batches = take(sampler, 1)
    with pytest.raises(ValueError, match="pool is empty at step 2"):
        take(sampler, 1)
    assert batches + take(sampler, 2) == take(
        build(config, 9, 4, functions={"m": [0, 2, 5, 5].__getitem__}), 3
    )


def test_samples_by_value_and_percentile(tmp_path):
    metric = files(tmp_path, "m", [5, 3, 9, 3, 7, 1, 8]) | discrete([3], [], most=3)
    sampler = build(section({"m": metric, "cut": truncation() | custom(1, 2)}), 7, 2)
    assert sampler.get_sample_based_on_metric_value("m", -np.inf, 5).tolist() == [5, 1, 3, 0]
    assert sampler.get_sample_based_on_metric_value("m", 3, 7.5).tolist() == [0, 4]
    assert sampler.get_sample_based_on_metric_value("m", 5, 6) is None
    assert sampler.get_sample_based_on_metric_percentile("m", 1, 3).tolist() == [3, 0, 4, 6, 2]
    assert sampler.get_sample_based_on_metric_percentile("m", 3, 3) is None
    with pytest.raises(ValueError, match=r"of \['m'\]; found 'cut'"):
        sampler.get_sample_based_on_metric_value("cut", 0, 1)


def two_clusters(folder):
    sampler = build(section({"m": files(folder, "m", LENGTHS) | discrete([14, 60], [1])}), N, 400)
    take(sampler, 2)
    return sampler, [np.flatnonzero(mask).tolist() for mask in (LENGTHS <= 14, LENGTHS > 14)]


def test_a_cluster_gives_each_member_once_before_it_reshuffles(tmp_path, backend):
    sampler, members = two_clusters(tmp_path)
    for index, ids in enumerate(members):
        drawn = sampler.get_sample_from_cluster(index, 5) + sampler.get_sample_from_cluster(
            index, 3 * len(ids) - 5
        )
        laps = np.reshape(drawn, (3, -1)).tolist()
        assert [sorted(lap) for lap in laps] == [ids] * 3
        assert len(set(map(tuple, laps))) == 3
    twin, _ = two_clusters(tmp_path)
    assert take(sampler, 2) == take(twin, 2)
    with pytest.raises(ValueError, match="cidx must be from -2 to 1; found 2"):
        sampler.get_sample_from_cluster(2, 1)


def test_a_clusters_cursor_outlasts_steps_and_its_order_changes_with_a_reshuffle(tmp_path, backend):
    config = section({"m": files(tmp_path, "m", range(60)) | discrete([29, 59], [1])})
    rests = []
    for reshuffle in (False, True):
        sampler = build(config, 60, 4)
        sampler.get_next_global_batch()
        first = sampler.get_sample_from_cluster(0, 10)
        sampler.get_next_global_batch()
        if reshuffle:
            sampler.reshuffle_clusters(0)
        rests.append(sampler.get_sample_from_cluster(0, 20))
    assert sorted(first + rests[0]) == list(range(30))
    assert rests[1] != rests[0]
    assert len(set(rests[1]) & set(range(30))) == 20


def test_clusters_are_drawn_by_size_with_replacement(tmp_path, backend):
    sampler, members = two_clusters(tmp_path)
    counts, share = np.array([sampler.sample_from_clusters() for _ in range(200)]), len(members[0]) / N
    assert set(counts.sum(1)) == {400}
    assert counts[:, 0].mean() == pytest.approx(400 * share, abs=2.5)
    assert counts[:, 0].var() == pytest.approx(400 * share * (1 - share), rel=0.35)


def test_new_clusters_by_hand(tmp_path, backend):
    sampler = build(section({"m": files(tmp_path, "m", range(10)) | discrete([1, 9], [1])}), 10, 4)
    with pytest.raises(RuntimeError, match="no clusters before the first step"):
        sampler.sample_from_clusters()
    sampler.current_difficulties = {"m": 3}
    assert sampler.get_new_cluster({"m": -np.inf}).tolist() == [0, 1, 2, 3]
    sampler.current_difficulties["m"] = 5
    assert sampler.get_new_cluster({"m": 3}).tolist() == [4, 5]
    assert sampler.data_cluster_sizes == [4, 2]
    assert sorted(sampler.get_sample_from_cluster(1, 2)) == [4, 5]
    assert set(take(sampler, 2)[0]) == {0, 1}
    assert sampler.get_new_cluster({"m": 1}).tolist() == list(range(2, 10))
    assert sampler.data_cluster_sizes == [2, 8]


def test_while_the_gpu_is_undecided_bad_input_still_fails_at_construction(tmp_path, backend, monkeypatch):
    expected = take(build(rich(tmp_path), N, 4), 30)
    monkeypatch.setattr(Placement, "_undecided", lambda self: True)
    assert take(build(rich(tmp_path), N, 4), 30) == expected
    metrics = {
        "up": files(tmp_path, "up", [1, 2]) | discrete([2, 1], [4]),
        "down": files(tmp_path, "down", [2, 1]) | discrete([1], []),
    }
    with pytest.raises(ValueError, match=r"pool is empty at step 5,.*'up' has difficulty 1"):
        build(section(metrics), 2, 2)


def test_it_is_a_batch_sampler_for_a_data_loader(tmp_path):
    config = rich(tmp_path, epochs=1)
    loader = DataLoader(range(N), batch_sampler=build(config, N, 7, drop_last=False), num_workers=1)
    assert [batch.tolist() for batch in loader] == list(build(config, N, 7, drop_last=False))


@pytest.mark.slow
def test_only_initialize_needs_deepspeed():
    script = """
import sys
sys.modules["deepspeed"] = None
from gpusampler.deepspeed import DeepSpeedDataSampler, initialize
print(sorted(next(iter(DeepSpeedDataSampler({}, 3, 3, 0, 1, None, 1, 0)))))
initialize()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "[0, 1, 2]\n"
    assert "initialize needs DeepSpeed: pip install deepspeed" in result.stderr
