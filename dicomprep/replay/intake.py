"""The way into a buffer: straight for values on the host, and through the backlog for tensors on a card."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from dicomprep.engine.words import to_words
from dicomprep.errors import SettingError, whole
from dicomprep.replay import vector
from dicomprep.replay.backlog import Backlog, CardHistory, any_on_card, on_card
from dicomprep.replay.misuse import Overwrites, are_equal, copy_of
from dicomprep.replay.stores.planes import PlaneStore
from dicomprep.replay.transitions import Step, Transitions
from dicomprep.replay.vector import Column, Info


class Intake:
    """Keeps calls in order: once one waits in the backlog, the steps after it wait too."""

    def __init__(self, held: Transitions) -> None:
        self.held = held
        self._backlog = Backlog()
        self._histories: dict[int, CardHistory] = {}  # of environments whose planes come on a card
        self._overwrites = Overwrites()
        self._observed: dict[int, object] = {}  # by environment: the last observation, until a step is added

    def __len__(self) -> int:
        return min(self.held.ring.added + self._backlog.steps, self.held.ring.capacity)

    def add(self, step: Step) -> None:
        self._check_step(whole("env", step.env, 0), step.obs, step.next_obs)
        waits = self._backlog.steps or any_on_card(step)
        if waits or self._histories:
            self._follow(step.env, step.obs, step.next_obs, (step.terminated, step.truncated), False)
        if waits:
            self._backlog.put(lambda *fields: self.held.add(Step(*fields)), step, steps=1)
        else:
            self.held.add(step)

    def add_vector(self, columns: Sequence[Any], extras: Mapping[str, Column] | None, info: Info, mode: str) -> None:
        def add(*arguments: Any) -> None:
            self.held.add_each(vector.split(*arguments), mode == "next_step")

        obs, _, _, next_obs, terminated, truncated, _ = columns
        for env in range(len(obs)):
            self._check_step(env, obs[env], next_obs[env])
        for env in range(len(obs)) if self._histories or self._has_history(obs) else ():
            flags = terminated[env], truncated is not None and truncated[env]
            self._follow(env, obs[env], next_obs[env], flags, mode == "next_step")
        if self._backlog.steps or any_on_card([*columns, extras]):
            self._backlog.put(add, [list(columns), extras, info, mode], steps=len(obs))
        else:
            add(columns, extras, info, mode)

    def update(self, function: Callable[..., None], index: object, values: object) -> None:
        """Call `function(index, values)`, where the values may be named ones."""
        if any_on_card((index, values)):
            self._backlog.put(function, [index, values])
        else:
            # An earlier update must not undo this one.
            if self._backlog.calls and any(not call.steps for call in self._backlog.calls):
                self._backlog.run_all()
            function(index, values)

    def _check_step(self, env: int, obs: object, next_obs: object) -> None:
        self._overwrites.check(env, obs, next_obs)
        self._observed.pop(env, None)

    def _check_observation(self, env: int, obs: object) -> None:
        """Raise if an environment has moved on without an `add`, so that its history is not known."""
        checked = self.held.store.accept(obs, "obs")
        previous = self._observed.get(env)
        if previous is not None and not are_equal(previous, checked):
            self.catch_up()
            if not self.held.goes_on(env, checked) and not self.held.has_ended_on(env, previous):
                raise SettingError(
                    "observe was given two observations in a row without an add, and the buffer's history holds only "
                    "what was added. To act without adding, as in evaluation, use dp.Observer."
                )
        self._observed[env] = copy_of(checked)

    def observe(self, obs: object, env: int) -> Tensor:
        if self.held.ring.history > 1:
            self._check_observation(env, obs)
        if self._has_history(obs):
            planes = self._checked(obs, "obs")
            return self._store.show(self._history_of(env, planes).ending_in(planes))
        if self.held.ring.history > 1:
            self.catch_up()
        return self.held.observe(obs, env)

    def next_round(self) -> None:
        """Carry out what is due before a sample."""
        self._backlog.next_round()
        if not self.held.ring.added:
            self.catch_up()

    def catch_up(self) -> None:
        """Carry out the whole backlog, which may wait for the card."""
        self._backlog.run_all()

    @property
    def _store(self) -> PlaneStore:
        assert isinstance(self.held.store, PlaneStore)
        return self.held.store

    def _has_history(self, obs: object) -> bool:
        return self.held.ring.history > 1 and on_card(obs) and isinstance(self.held.store, PlaneStore)

    def _checked(self, obs: object, name: str, like: Tensor | None = None) -> Tensor:
        planes = self._store.accept(obs, name, like)
        assert isinstance(planes, Tensor)
        return planes

    def _follow(self, env: int, obs: object, next_obs: object, flags: Sequence[object], drop_resets: bool) -> None:
        if self._has_history(obs) and on_card(next_obs):
            planes = self._checked(obs, "obs")
            self._history_of(env, planes).step(planes, self._checked(next_obs, "next_obs", planes), flags, drop_resets)
        elif self._histories:
            self._histories.pop(env, None)

    def _history_of(self, env: int, obs: Tensor) -> CardHistory:
        if env not in self._histories:
            self.catch_up()
            frames = self.held.earlier_frames(env)
            if frames.size:
                self._histories[env] = CardHistory(self._store.words(frames, obs.device), True)
            else:
                self._histories[env] = CardHistory(to_words(obs).expand(self.held.ring.history, *obs.shape), False)
        return self._histories[env]
