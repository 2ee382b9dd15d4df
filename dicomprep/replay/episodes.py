"""The actors' side of a buffer: adding the steps of episodes under way, and showing a policy their history."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dicomprep.engine.integers import as_int16
from dicomprep.errors import DicomprepError, SettingError
from dicomprep.replay.deferred import Backlog, GpuHistory
from dicomprep.replay.misuse import Breaks, LastObserved
from dicomprep.replay.ring import NONE
from dicomprep.replay.steps import Column, Steps, in_both, is_array, named
from dicomprep.replay.stores import Checked, Store
from dicomprep.replay.transitions import Outcomes, Transitions


class Episodes:
    """Takes steps into a store and its transitions, for any number of environments at once.

    The caller holds the buffer's lock. Steps keep their order: once one waits in the backlog for a GPU, so do all that
    follow it.
    """

    def __init__(self, store: Store, transitions: Transitions, backlog: Backlog) -> None:
        self._store = store
        self._transitions = transitions
        self._ring = transitions.ring
        self._backlog = backlog
        self.breaks = Breaks()
        self._last_observed = LastObserved()
        self._histories: dict[range, GpuHistory] = {}  # of the environments whose planes come on a GPU

    # Adding

    def add(self, steps: Steps, waits: bool) -> None:
        """Add a step for each environment, or none if one is wrong. With `waits`, some of their values are on a GPU."""
        if waits or self._backlog.steps:
            self._add_later(steps)
        else:
            self._add(steps)
            if self._histories:
                self._drop_histories(steps.envs)
        self._last_observed.forget(steps.envs)

    def _add_later(self, steps: Steps) -> None:
        obs = self._store.accept_early(steps.obs, "obs", steps.envs)
        next_obs = self._store.accept_early(steps.next_obs, "next_obs", steps.envs, obs)
        steps = steps._replace(obs=obs, next_obs=next_obs)
        history = None
        if self._ring.history > 1 and self._store.stays_on_gpu(obs) and self._store.stays_on_gpu(next_obs):
            history = self._history_on_gpu(steps.envs, obs).after(steps)
        self._backlog.put(lambda *columns: self._add(Steps(*columns)), steps, steps=len(steps.envs))
        self._drop_histories(steps.envs)
        if history:
            self._histories[steps.envs] = history

    def _add(self, steps: Steps) -> None:
        store = self._store
        transitions = self._transitions
        ring = self._ring
        # All that can fail or warn comes before anything is changed.
        obs = store.accept(steps.obs, "obs", steps.envs)
        next_obs = store.accept(steps.next_obs, "next_obs", steps.envs, obs)
        outcomes = transitions.accept(steps)
        if steps.autoreset == "same_step":
            next_obs = self._with_last_observations(next_obs, steps, outcomes)
        if self.breaks.are_many:
            self.check_links(self._is_reset_ambiguous(steps))
        room = transitions.room_for(outcomes)
        frames = ring.frames_held + 2 * len(obs)
        ring.make_room(frames)
        store.make_room(frames, obs)

        lanes = ring.lanes(steps.envs)
        begins_on_last = store.equals(ring.last_frames(lanes), obs)
        placed = transitions.append(room, lanes, begins_on_last, outcomes, steps.autoreset == "next_step")
        if placed.any_begins:
            store.write(placed.obs_frames, obs)
        store.write(placed.next_frames, next_obs)
        if placed.any_cut_off or self.breaks.are_recent:
            self._note_breaks(lanes, placed.cut_off, obs, self._links_matter or steps.autoreset == "next_step")

    def _is_reset_ambiguous(self, steps: Steps) -> bool:
        """Whether two vector environments seem to alternate while a reset is due, which would be stored as a step."""
        is_due = steps.autoreset == "next_step" and self._ring.are_resetting(self._ring.lanes(steps.envs)).any()
        return bool(is_due) and self.breaks.keep_resuming

    def _with_last_observations(self, next_obs: Checked, steps: Steps, outcomes: Outcomes) -> Checked:
        """Put the final observations of ended episodes into `next_obs`.

        Under same-step autoreset, a step gives the next episode's first observation, and the final one in its info.
        """
        has_ended = outcomes.terminated | outcomes.truncated
        ended = np.flatnonzero(has_ended if steps.lacks_next is None else has_ended & ~steps.lacks_next)
        if not ended.size:
            return next_obs
        if steps.finals is None:
            raise SettingError("autoreset 'same_step' needs the step's info, with its final_obs.")
        finals: Any = self._store.last_observations(steps.finals)
        chosen = finals[ended] if is_array(finals) else [finals[env] for env in ended]
        try:
            last = self._store.accept(chosen, "final_obs", None, next_obs)
        except DicomprepError:
            for env in ended.tolist():  # so that the error has the environment's own number
                self._store.accept([finals[env]], named("final_obs", env, len(next_obs)), None, next_obs)
            raise
        next_obs = next_obs.copy()
        next_obs[ended] = self._store.on_host(last)
        return next_obs

    def _note_breaks(self, lanes: NDArray[np.int64], cut_off: NDArray[np.int64], obs: Checked, follow: bool) -> None:
        """Count the episodes that a call has cut off. With `follow`, see if its first break resumes an earlier one."""
        ring = self._ring
        broke = cut_off != NONE
        self.breaks.note_steps(lanes, broke)
        if follow and broke.any():
            first = int(broke.argmax())

            def leads_to_obs(serial: int) -> bool:
                (slot,) = ring.slots_of(np.array([serial]))
                frames = np.array([NONE if slot == NONE else ring.steps["next"][slot]], np.int64)
                return self._store.equals(frames, obs[first : first + 1])[0]

            self.breaks.note_break(cut_off.item(first), leads_to_obs)

    @property
    def _links_matter(self) -> bool:
        return self._transitions.n_step > 1 or self._ring.history > 1 or self._transitions.sequences is not None

    def check_links(self, matter_now: bool) -> None:
        """Raise if episodes are being cut into pieces and the links between their steps are needed.

        Some buffers always need the links. `matter_now` says that this call does.
        """
        if matter_now or self._links_matter:
            self.breaks.check()

    # Observing

    def observe(self, column: Column, envs: range, out: Tensor | None) -> Tensor:
        """The policy's input for one observation of each environment, with its history."""
        store = self._store
        ring = self._ring
        obs = store.accept(column, "obs", envs)
        if ring.history == 1:
            return store.observe(None, obs, out)
        self._check_observed(envs, obs)
        if store.stays_on_gpu(obs):
            images = store.observe_histories(self._history_on_gpu(envs, obs).ending_in(obs), out)
        else:
            self._backlog.run_all()
            images = store.observe(ring.histories(self._frames_to_go_on_from(envs, obs)), obs, out)
        self._last_observed.note(envs, obs)
        return images

    def _frames_to_go_on_from(self, envs: range, obs: Checked) -> NDArray[np.int64]:
        """The stored frame of each observation that equals the last `next_obs` of a running episode; else NONE."""
        lanes = self._ring.lanes(envs)
        frames = self._ring.last_frames(lanes)
        return np.where(self._ring.are_under_way(lanes) & self._store.equals(frames, obs), frames, NONE)

    def _check_observed(self, envs: range, obs: Checked) -> None:
        """Raise if an environment has moved on without an `add`, so that its history is not known."""
        if not self._last_observed.are_pending(envs):
            return
        store = self._store
        ring = self._ring
        obs = store.on_host(obs)
        previous = self._last_observed.last(envs, obs, store.on_host)
        has_moved = (previous != obs).reshape(len(obs), -1).any(axis=1)
        self._backlog.run_all()
        lanes = ring.lanes(envs)
        has_ended = ~ring.are_under_way(lanes) & ring.holds_last_steps(lanes)
        was_the_last = has_ended & store.equals(ring.last_frames(lanes), previous)
        if (has_moved & ~was_the_last & (self._frames_to_go_on_from(envs, obs) == NONE)).any():
            raise SettingError(
                "observe was given two observations in a row without an add, and the buffer's history holds only "
                "what was added. To act without adding, as in evaluation, use dp.Observer."
            )

    def _history_on_gpu(self, envs: range, obs: Tensor) -> GpuHistory:
        """The last frames of some environments. The first time, they are fetched from the store."""
        if envs not in self._histories:
            self._backlog.run_all()
            self._drop_histories(envs)
            ring = self._ring
            lanes = ring.lanes(envs)
            is_known = ring.holds_last_steps(lanes)
            is_under_way = ring.are_under_way(lanes)
            last_frames = ring.last_frames(lanes)
            shown = ring.histories(np.where(is_under_way, last_frames, NONE))
            shown[:, -1] = last_frames  # which a reset begins on
            if (shown == NONE).all():
                frames = torch.zeros_like(as_int16(obs))[:, None].expand(-1, ring.history, *obs.shape[1:])
            else:
                frames = self._store.copy_frames(shown.clip(0), obs.device)
            self._histories[envs] = GpuHistory.of(frames, is_under_way, ring.are_resetting(lanes), ~is_known)
        return self._histories[envs]

    def _drop_histories(self, envs: range) -> None:
        """Drop the histories on a GPU that have any of some environments."""
        if self._histories.pop(envs, None) is None:
            for held in [held for held in self._histories if in_both(held, envs)]:
                del self._histories[held]
