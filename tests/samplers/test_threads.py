"""Methods that only report change nothing, even beside a thread that iterates."""

import pickle
import sys
import threading

import numpy as np
import pytest

from gpusampler import CurriculumSampler, Metric, MixtureSampler, PrioritySampler
from tests.samplers.support import WITH_BLENDS, epochs


def growing(step):
    return 100 + 90 * step


def waves(step):
    return 100 + 900 * (step % 5)


def moving(step):
    return [1, 1 + step % 7]


VALUES = np.random.default_rng(0).permutation(6000)
BUILDERS = {
    **WITH_BLENDS,
    "growing": lambda: CurriculumSampler(Metric(VALUES, growing), batch_size=8, steps_per_epoch=20),
    "waves": lambda: CurriculumSampler(
        Metric(VALUES, waves), batch_size=8, steps_per_epoch=20, weights=VALUES
    ),
    "moving": lambda: MixtureSampler([50, 70], moving, batch_size=8, steps_per_epoch=20),
}


def report(sampler):
    sampler.state_dict(), sampler.epoch, sampler.seed, sampler.device, len(sampler), pickle.dumps(sampler)
    if isinstance(sampler, CurriculumSampler) and (step := sampler.step - 1) >= 0:
        for each in (0, step):
            assert len(sampler.pool(each)) == sampler.pool_size(each)
    if hasattr(sampler, "stats"):
        sampler.stats(25), sampler.batch_at(2)
    if hasattr(sampler, "indices"):
        sampler.indices(0, 5)


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("kind", BUILDERS)
def test_reports_beside_an_iterating_thread(kind):
    expected = epochs(BUILDERS[kind](), 3)
    for _ in range(3):
        sampler, got = BUILDERS[kind](), []
        thread = threading.Thread(target=lambda: got.extend(epochs(sampler, 3)))  # noqa: B023
        thread.start()
        while thread.is_alive():
            report(sampler)
        assert got == expected


def test_a_schedule_may_wait_for_a_thread_that_reports():
    def schedule(step):
        reader = threading.Thread(target=report, args=(sampler,), daemon=True)
        reader.start()
        reader.join(20)
        assert not reader.is_alive()
        return growing(step)

    report = CurriculumSampler.state_dict
    sampler = CurriculumSampler(Metric(VALUES, schedule), batch_size=8, steps_per_epoch=20)
    assert list(sampler) == list(BUILDERS["growing"]())


def test_a_state_and_a_pickle_of_priorities_do_not_wait_for_each_other(monkeypatch):
    sampler, report = PrioritySampler(VALUES, batch_size=8), PrioritySampler._report
    saver = threading.Thread(target=sampler.state_dict, daemon=True)
    pickler = threading.Thread(target=pickle.dumps, args=(sampler,), daemon=True)

    def report_once_a_pickle_has_begun(self):
        pickler.start()
        pickler.join(0.1)
        return report(self)

    monkeypatch.setattr(PrioritySampler, "_report", report_once_a_pickle_has_begun)
    saver.start()
    for thread in (saver, pickler):
        thread.join(10)
        assert not thread.is_alive()
