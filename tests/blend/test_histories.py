"""Random histories of all that may happen to a run, against the model of docs/streams.md."""

import itertools
import pickle
from random import Random

import pytest

from gpusampler.blend import marks, reports
from gpusampler.runtime import readahead
from gpusampler.streams import base
from tests.blend import support
from tests.blend.model import Model
from tests.blend.support import KINDS, build, endless, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class History:
    """The samplers of all ranks beside the model. Each public method is something that may happen."""

    def __init__(self, random, kind):
        self.random, self.job = random, support.random_job(random, kind)
        self.first_job, self.changes, self.model = self.job, [], Model(self.job)
        self.earliest = 0
        self._launch(self._layout())

    def _layout(self):
        return self.random.choice([size for size in (1, 2, 3, 4) if self.job.batches % size == 0])

    def _launch(self, world_size, prepare=lambda sampler: None):
        """Only the first launch is told the seed, and each has epochs of another length."""
        options = {"steps_per_epoch": self.random.choice([None, 1, 5, 100])}
        options |= {"seed": 99} if hasattr(self, "ranks") else {}
        self.ranks = [build(self.job, world_size, rank, **options) for rank in range(world_size)]
        for sampler in self.ranks:
            prepare(sampler)
        self.running = [endless(sampler) for sampler in self.ranks]

    def _batches(self, micro_batches):
        return [next(each) for _ in range(micro_batches) for each in self.running]

    def _state(self):
        states = [saved(sampler) for sampler in self.ranks]
        assert all(state == states[0] for state in states)
        return states[0]

    def _resume(self, world_size):
        state = self._state()
        assert self.earliest <= state["earliest_step"] <= state["step"]
        self.earliest = state["earliest_step"]
        self._launch(world_size, lambda sampler: sampler.load_state_dict(state))

    def draw(self):
        for _ in range(self.random.randint(1, 5)):
            assert {sampler.step for sampler in self.ranks} == {self.model.step}
            assert self._batches(self.job.batches // len(self.ranks)) == self.model.draw()

    def ask(self):
        step, sampler = self.model.step, self.ranks[-1]
        drawn = {f"{name}/drawn": source.drawn for name, source in self.model.sources.items()}
        pools = {f"{name}/pool": len(each.members.pool(step)) for name, each in self.model.sources.items()}
        batch, stats = sampler.batch_at(step).tolist(), sampler.stats(step)
        assert stats.items() >= {**drawn, **pools, "samples": len(batch)}.items()
        batches = self._batches(self.job.batches // len(self.ranks))
        assert batches == self.model.draw()
        assert batch == list(itertools.chain(*batches))

    def resize(self):
        self._resume(self._layout())

    def die_within_a_step(self):
        accumulation = self.job.batches // len(self.ranks)
        done = self.random.randrange(accumulation)
        batches = self._batches(done)
        self._resume(len(self.ranks))
        assert batches + self._batches(accumulation - done) == self.model.draw()

    def seek(self):
        step = self.random.randint(max(self.earliest, self.model.step - 6), self.model.step + 6)
        if step < self.model.step:
            self.model = Model(self.first_job)
            for at, job, skip in self.changes:
                self._model_to(at)
                self.model.continue_as(job, skip)
        self._model_to(step)
        self.ranks = pickle.loads(pickle.dumps(self.ranks)) if self.random.random() < 0.3 else self.ranks
        for sampler in self.ranks:
            sampler.seek(step)
        self.running = [endless(sampler) for sampler in self.ranks]

    def _model_to(self, step):
        while self.model.step < step:
            self.model.draw()

    def change(self):
        old, state, skip = self.ranks[-1], self._state(), self.random.choice([0, 0, 0, 1, 3])
        self.job, self.earliest = support.changed(self.random, self.job), self.model.step
        self.changes.append((self.model.step, self.job, skip))
        if self.model.continue_as(self.job, skip):
            with pytest.raises(ValueError, match="only the old sampler can tell"):
                build(self.job).continue_from(state, skip=skip)
        elif self.random.random() < 0.7:
            old = state
        self._launch(self._layout(), lambda sampler: sampler.continue_from(old, skip=skip))
        if self.random.random() < 0.3:  # as a trainer does that restores its checkpoint
            for sampler in self.ranks:
                sampler.load_state_dict(state)


def play(seed, events=14):
    random = Random(seed)
    history = History(random, KINDS[seed % len(KINDS)])
    names = ["draw", "draw", "change", "change", "change", "ask", "resize", "die_within_a_step", "seek"]
    for name in [*random.choices(names, k=events), "draw", "ask"]:
        getattr(history, name)()


@pytest.mark.parametrize("seed", range(25))
def test_a_random_history_equals_the_model(backend, seed):
    play(seed + 100 * ["native", "numpy", "cuda"].index(backend.name), 6 if backend.name == "numpy" else 14)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300, 305))
def test_so_it_does_with_8_byte_ids_and_small_blocks(backend, monkeypatch, seed):
    monkeypatch.setattr(base, "NARROW_IDS", 20)  # so that sources of both widths meet
    monkeypatch.setattr(readahead, "FIRST_BLOCK", 1)
    play(seed, 8)


@pytest.mark.parametrize("seed", range(400, 410))
def test_so_it_does_where_a_lap_is_marked_and_counted_in_many_chunks(monkeypatch, seed):
    monkeypatch.setattr(marks, "_SAMPLES_AT_ONCE", 5)
    monkeypatch.setattr(reports, "_ROWS_AT_ONCE", 2)
    play(seed)
