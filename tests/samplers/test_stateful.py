"""Random sequences of everything that a training loop does, against a model of a few lines.

The model knows each epoch's global stream, and where a new pass starts. It always calls `set_epoch`
after a load or a seek, as the recipes do; test_epochs.py covers the loops that do not.
"""

import functools
import pickle

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.samplers.support import ALL, INDEX, N, flat, interleave, take


@functools.cache
def global_stream(kind, epoch):
    sampler = ALL[kind]()
    sampler.set_epoch(epoch)
    return flat(sampler) if kind != "priority" else [index for _ in range(200) for index in flat(sampler)]


class Job(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.ranks = [ALL[kind]()]
        self.bookmark, self.drawn, self.checkpoints = None, 0, []
        self.set_epoch(0)

    def start(self):
        return self.bookmark[1] if self.bookmark and self.bookmark[0] == self.epoch else 0

    def round(self):
        return len(self.ranks) if self.kind in INDEX else 12

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        for sampler in self.ranks:
            sampler.set_epoch(epoch)
        if epoch != getattr(self, "epoch", None):
            self.epoch, self.running = epoch, None
            self.position = self.start()

    @rule(items=st.sampled_from([1, 2, 3, 7, 200]), fresh=st.booleans(), tensors=st.booleans())
    def iterate(self, items, fresh, tensors):
        """A fresh pass of one item is a peek."""
        if fresh or self.running is None:
            self.running = [
                s.tensors() if tensors and self.kind not in INDEX else iter(s) for s in self.ranks
            ]
            self.position = self.start()
            self.bookmark = self.epoch, self.position
        taken = [
            [item.tolist() if hasattr(item, "tolist") else item for item in take(it, items)]
            for it in self.running
        ]
        count = min(items, (N - self.position) // self.round()) * self.round()
        epoch, first = (0, self.drawn) if self.kind == "priority" else (self.epoch, self.position)
        assert interleave(taken) == global_stream(self.kind, epoch)[first : first + count]
        self.drawn += count
        self.position = N if N - self.position - count < self.round() else self.position + count

    @precondition(lambda self: hasattr(self.ranks[0], "seek"))
    @rule(step=st.integers(0, 39))
    def seek(self, step):
        for sampler in self.ranks:
            sampler.seek(step)
        self.arrive(step // 10, step % 10 * 12)

    @rule()
    def save(self):
        self.checkpoints.append((self.ranks[-1].state_dict(), self.epoch, self.position, self.drawn))

    @precondition(lambda self: self.checkpoints)
    @rule(which=st.integers(0, 9), world_size=st.sampled_from([None, 1, 2, 3]))
    def load(self, which, world_size):
        state, epoch, position, self.drawn = self.checkpoints[which % len(self.checkpoints)]
        if world_size:
            self.ranks = [ALL[self.kind](world_size, rank) for rank in range(world_size)]
        for sampler in self.ranks:
            sampler.load_state_dict(state)
        self.arrive(epoch, position)

    def arrive(self, epoch, position):
        self.bookmark, self.epoch = (epoch, position), None
        self.set_epoch(epoch)

    @rule()
    def through_pickle(self):
        self.ranks, self.running = pickle.loads(pickle.dumps(self.ranks)), None

    @invariant()
    def every_state_says_where_we_are(self):
        for sampler in self.ranks:
            state = sampler.state_dict()
            assert (state["epoch"], state["position"]) == (self.epoch, self.position)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:epoch . is being replayed")
@pytest.mark.parametrize("kind", ALL)
def test_random_sequences(backend, kind):
    examples = 5 if backend.name == "numpy" else 40
    run_state_machine_as_test(
        lambda: Job(kind), settings=settings(max_examples=examples, stateful_step_count=25)
    )
