"""The epoch lifecycle against a plain model of docs/splitting.md and docs/resume.md. No cluster."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ray_equal_split import SplitError, StateError
from ray_equal_split.split.coordinator.lifecycle import TRANSITIONS, Event, Lifecycle, Mode
from ray_equal_split.split.dealing.layout import Layout
from ray_equal_split.split.dealing.position import Position
from ray_equal_split.split.resume.state import State

STATES = [State(epoch, Position(Layout(1), rows, 0, rows)) for epoch, rows in [(0, 4), (1, 0)]]
SPLITS = st.integers(0, 2)


@dataclass
class Rank:
    mode: Mode = Mode.NEW
    next_epoch: int = 0
    state: State | None = None  # Loaded, and its epoch neither finished nor passed.
    loop: int | None = None
    epoch: int | None = None
    loaded: bool = False

    @property
    def ended(self):
        return self.mode in (Mode.CLOSED, Mode.CUT_OFF)


@seed(0)
class AgainstTheManual(RuleBasedStateMachine):
    @initialize(n=st.integers(1, 3), deterministic=st.booleans(), resumes=st.booleans())
    def start(self, n, deterministic, resumes):
        self.real, self.deterministic = Lifecycle(n, deterministic), deterministic
        self.resumes = deterministic and resumes
        self.ranks = [Rank() for _ in range(n)]
        self.state = None
        self.begun = defaultdict(dict)  # For each epoch: the run from which each split got rows.
        self.finished = set()
        self.holding = set()

    def rank(self, split):
        return split % len(self.ranks), self.ranks[split % len(self.ranks)]

    def refused(self, error, message, event, *args):
        before = copy.deepcopy([(s.mode, s.next_epoch) for s in self.real.splits])
        with pytest.raises(error, match=message):
            event(*args)
        assert [(s.mode, s.next_epoch) for s in self.real.splits] == before
        assert self.real.take_released() == []

    def held_for(self, split, epoch):
        runs = (run for run in self.real.runs if run.epoch == epoch)
        return any(split in run.members - run.readers for run in runs)

    def released(self, split, epoch):
        return not self.deterministic and self.begun[epoch] and not self.held_for(split, epoch)

    @rule(split=SPLITS)
    def claim(self, split):
        split, rank = self.rank(split)
        epoch = rank.next_epoch
        without = [peer for peer in self.ranks if peer.loop and not peer.loaded]
        if rank.ended:
            return self.refused(SplitError, "closed|cut off", self.real.claim, split)
        if self.state and (not rank.loaded or (without and not rank.loop)):
            return self.refused(StateError, "without it", self.real.claim, split)
        if self.released(split, epoch):
            return self.refused(SplitError, "handed out", self.real.claim, split)
        run = self.real.claim(split)
        resume = rank.state if rank.state and rank.state.epoch == epoch else None
        assert (run.epoch, run.resume) == (epoch, resume)
        if not self.deterministic:  # Rows from two runs of one epoch could overlap.
            assert split not in self.begun[epoch]
            assert set(self.begun[epoch].values()) <= {run}
        if not self.begun[epoch] and not self.state:  # No peer that is yet to come is left out.
            coming = {i for i, r in enumerate(self.ranks) if not r.ended and r.next_epoch <= epoch}
            assert run.claims > 1 or self.went_back or coming <= run.members
        self.begun[epoch][split] = run
        rank.mode, rank.epoch, rank.next_epoch = Mode.READING, epoch, epoch + 1
        rank.loop = self.real.splits[split].loop.id
        if rank.state and rank.state.epoch < epoch:
            rank.state = None

    went_back = False

    @rule(split=SPLITS, finishes=st.booleans())
    def end_loop(self, split, finishes):
        split, rank = self.rank(split)
        event = self.real.finish if finishes else self.real.leave
        if rank.mode is not Mode.READING:
            return self.refused(SplitError, "no longer|closed|cut off", event, split, rank.loop)
        self.refused(SplitError, "can no longer be used", event, split, rank.loop + 1)
        resumed = self.real.run_of(split, rank.loop).resume
        event(split, rank.loop)
        rank.mode = Mode.FINISHED if finishes else Mode.LEFT
        if finishes:
            self.finished.add(rank.epoch)
            rank.state = None if resumed else rank.state

    @rule(split=SPLITS, epoch=st.integers(0, 3))
    def set_epoch(self, split, epoch):
        split, rank = self.rank(split)
        if rank.ended:
            return self.refused(SplitError, "closed|cut off", self.real.set_epoch, split, epoch)

        def only_looked(number):
            return list(self.begun[number]) == [split] and number not in self.finished

        if self.released(split, epoch) and not only_looked(epoch):
            return self.refused(SplitError, "handed out", self.real.set_epoch, split, epoch)
        reading = rank.epoch if rank.mode is Mode.READING else None
        alone = reading == epoch and self.real.splits[split].run.only_reader == split
        self.real.set_epoch(split, epoch)
        for number in list(self.begun):
            if only_looked(number) and (number == epoch or epoch < number != reading):
                self.begun[number].clear()
        self.went_back |= epoch < rank.next_epoch
        rank.next_epoch, rank.mode = epoch, Mode.LEFT if alone else rank.mode

    @precondition(lambda self: self.resumes)
    @rule(split=SPLITS, state=st.sampled_from(STATES))
    def load(self, split, state):
        split, rank = self.rank(split)
        if rank.ended:
            return self.refused(SplitError, "closed|cut off", self.real.load, split, state)
        if self.state not in (None, state) and not rank.loaded:
            return self.refused(StateError, "different states", self.real.load, split, state)
        self.real.load(split, state)
        for peer in self.ranks:
            peer.loaded &= state == self.state
        self.state = rank.state = state
        rank.mode, rank.next_epoch, rank.loaded = Mode.LOADED, state.epoch, True

    @precondition(lambda self: any(self.begun.values()))
    @rule(split=SPLITS, cut=st.booleans())
    def end_split(self, split, cut):
        split, rank = self.rank(split)
        if cut and not rank.ended:
            self.real.cut_off(split, "cut off")
            rank.mode = Mode.CUT_OFF
        else:
            self.real.close(split)
            rank.mode = rank.mode if rank.ended else Mode.CLOSED

    @precondition(lambda self: self.deterministic)
    @rule(split=SPLITS)
    def release_unowed(self, split):
        split, _ = self.rank(split)
        owed = self.real.owed(split)
        self.real.release_unowed(split)
        assert {run for run in self.real.runs if split in run.members} == set(owed)
        self.went_back = True

    @invariant()
    def the_model_agrees(self):
        for split, (rank, status) in enumerate(zip(self.ranks, self.real.splits, strict=True)):
            assert (status.mode, status.next_epoch) == (rank.mode, rank.next_epoch)
            reads = [run.epoch for run in self.real.runs if split in run.readers]
            assert reads == ([rank.epoch] if rank.mode is Mode.READING else [])
            assert not (rank.ended and any(split in run.members for run in self.real.runs))
            ahead = [run.epoch for run in self.real.owed(split) if split not in run.readers]
            assert len(set(ahead)) == len(ahead) and min(ahead, default=9e9) >= rank.next_epoch

    @invariant()
    def the_actor_hears_of_every_release(self):
        holding = {(run, split) for run in self.real.runs for split in run.members}
        assert all(run.members for run in self.real.runs)
        assert set(self.real.take_released()) == self.holding - holding
        self.holding = holding


TestAgainstTheManual = AgainstTheManual.TestCase
TestAgainstTheManual.settings = settings(
    max_examples=200, stateful_step_count=40, deadline=None, database=None
)


def test_the_manual_shows_the_table():
    page = (Path(__file__).parents[2] / "docs/design.md").read_text()
    assert f"| mode | {' | '.join(event.value for event in Event)} |" in page
    for mode, row in TRANSITIONS.items():
        cells = (row[event].value if event in row else "-" for event in Event)
        assert f"| **{mode.value}** | {' | '.join(cells)} |" in page
