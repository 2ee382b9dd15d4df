"""Ways to get wrong data without noticing. Each works, warns or is refused."""

import os
import threading
import warnings

import gymnasium
import numpy as np
import pytest
import torch

import dicomprep as dp
from dicomprep.engine.backends import cpu
from dicomprep.replay.env import FindTargetEnv
from tests.common import python


def plane(value, dtype=np.uint8):
    return np.full((2, 2), value, dtype)


def two_searches(cache, **options):
    return gymnasium.vector.SyncVectorEnv(
        [lambda: FindTargetEnv(cache, {0: (0, 0, 1, 1)}, 8, max_steps=2)] * 2, **options
    )


def test_a_vector_environment_that_overwrites_its_observations(samples):
    envs = two_searches(samples, copy=False)
    obs, _ = envs.reset()
    next_obs, *outcome = envs.step([4, 4])
    with pytest.raises(dp.DicomprepError, match="copy=True"):
        dp.ReplayBuffer(9).add_vector(obs, [4, 4], outcome[0], next_obs, *outcome[1:])


def test_views_under_same_step_autoreset(samples):
    envs, buffer = two_searches(samples, autoreset_mode="SameStep"), dp.ReplayBuffer(9, cache=samples, size=8)
    views = envs.reset()[1]["view"]
    for _ in range(3):
        _, reward, terminated, truncated, info = envs.step([4, 4])
        buffer.add_vector(views, [4, 4], reward, info["view"], terminated, truncated, info, autoreset="same_step")
        views = info["view"]
    seen = buffer.take([0, 2, 4], details=True).extras
    assert (seen["view"][:, 1].tolist(), seen["next_view"][:, 1].tolist()) == ([0, 8, 0], [8, 14, 8])


@pytest.mark.parametrize("length", [7, 20, 40])
def test_sequences_train_on_every_step_equally_often(length):
    buffer = dp.ReplayBuffer(190, seed=0)
    for step in range(240):
        buffer.add(plane(step), step, 0, plane(step + 1), step % 40 == 39)
    runs = buffer.sample_sequences(20_000, length)
    counts = np.bincount(runs.action[runs.mask])[50:]
    assert counts.min() > 0.8 * counts.max()


def test_a_sequences_priority_is_its_own():
    buffer = dp.ReplayBuffer(8, seed=0, prioritized=True, alpha=1, beta=1)
    for step in range(8):
        buffer.add(plane(step), step, 0, plane(step + 1), False)
    buffer.sample_sequences(1, 4)
    buffer.update_priorities([0, 4], [1, 3])
    runs = buffer.sample_sequences(4000, 4)
    assert (runs.index == 4).float().mean() == pytest.approx(0.75, abs=0.03)
    assert runs.weight.tolist() == pytest.approx(np.where(runs.index == 4, 1 / 3, 1))


def test_a_given_priority_counts():
    buffer = dp.ReplayBuffer(8, seed=0, prioritized=True, alpha=0.5, beta=1)
    for priority in (1, 4):
        buffer.add(plane(0), 0, 0, plane(0), True, priority=priority)
    batch = buffer.sample(50)
    assert set(zip(batch.index.tolist(), batch.weight.tolist(), strict=True)) == {(0, 1), (1, 0.5)}


def test_flips_tell_which_actions_to_mirror():
    buffer = dp.ReplayBuffer(1, dp.BatchTransform(0, 1, augment=dp.Augment(hflip=0.5)), seed=0)
    buffer.add(frame := np.uint8([[255, 0]]), 0, 0, frame, False)
    batch = buffer.sample(40, details=True)
    assert 0 < batch.extras["flips"][:, 0].sum() < 40 and torch.equal(
        batch.extras["flips"][:, 0], batch.obs[:, 0, 0, 0] == 0
    )


def test_raw_ten_bit_pixels():
    with pytest.warns(UserWarning, match="65535"):
        buffer = dp.ReplayBuffer(99, dp.BatchTransform())
        for step in range(40):
            buffer.add(plane(1023 - step, np.uint16), 0, 0, plane(1022 - step, np.uint16), False)
        buffer.sample(1)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_actor():
    buffer = dp.ReplayBuffer(9)
    buffer.add(plane(0), 0, 0, plane(1), False)
    if (child := os.fork()) == 0:
        with warnings.catch_warnings(record=True, action="always") as caught:
            buffer.add(plane(1), 0, 0, plane(2), False)
        os._exit(sum("forked" in str(warning.message) for warning in caught))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_interleaved_environments_are_loud_and_a_reset_by_hand_is_not():
    buffer = dp.ReplayBuffer(999, n_step=3)
    with warnings.catch_warnings(action="error"):
        for step in range(200):
            buffer.add(plane(step % 10), 0, 0, plane(step % 10 + 1), False)
    with pytest.warns(UserWarning, match="env="):
        for step in range(20):
            buffer.add(plane(step % 2 * 100 + step // 2), 0, 0, plane(step % 2 * 100 + step // 2 + 1), False)


def test_a_thread_that_outlives_the_main_one():
    script = """
import threading, numpy as np, torch, dicomprep as dp
torch.set_num_threads(2)
buffer = dp.ReplayBuffer(9, dp.BatchTransform())
buffer.add(plane := np.zeros((224, 224), "u1"), 0, 0, plane, False)
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(buffer.sample(32).obs)))).start()
"""
    result = python("-c", script)
    assert result.stdout == "32\n", result.stderr


def test_a_fractional_step(hu):
    with pytest.raises(dp.DicomprepError, match="0.5"):
        dp.View(1).step(hu, 0.5)


def test_actors_add_while_a_batch_is_rendered_and_do_not_change_it(monkeypatch):
    buffer, run = dp.ReplayBuffer(2, dp.BatchTransform(0, 1)), cpu.run
    buffer.add(plane(255), 0, 0, plane(255), True)

    def overwritten_meanwhile(*arguments):
        actor = threading.Thread(target=lambda: [buffer.add(plane(0), 0, 0, plane(0), True) for _ in range(9)])
        actor.start()
        actor.join(60)  # only a lock that is held can make it wait so long
        assert not actor.is_alive()
        run(*arguments)

    monkeypatch.setattr(cpu, "run", overwritten_meanwhile)
    assert (buffer.sample(4).obs == 1).all() and len(buffer) == 2


def test_a_reset_that_follows_clear_is_no_transition(tmp_path):
    frames = [np.full((1, 2, 2), number, np.uint8) for number in range(4)]
    buffer = dp.ReplayBuffer(9)
    buffer.add_vector(frames[0], [0], [1.0], frames[1], [True], extras={"state": [0.0]})
    buffer.clear()
    buffer.update_extras([0], {"state": [1.0]})
    buffer.save(tmp_path / "replay.npz")
    for each in (buffer, dp.ReplayBuffer.load(tmp_path / "replay.npz")):
        each.add_vector(frames[1], [0], [0.0], frames[2], [False])
        each.add_vector(frames[2], [0], [1.0], frames[3], [False])
        assert len(each) == 1 and each.sample(1).obs.unique().tolist() == [2]


def test_one_formula_gives_the_targets_of_several_agents():
    planes = np.zeros((2, 2, 2), np.uint8)
    buffer = dp.ReplayBuffer(9, gamma=0.5, agents=2)
    buffer.add(planes, [0, 0], [1.0, 2.0], planes, True)
    buffer.add(planes, [0, 0], [3.0, 4.0], planes, False)
    batch = buffer.take([0, 1])
    assert (batch.reward + batch.discount * torch.full((2, 2), 10)).tolist() == [[1, 2], [8, 9]]


class OnCard(torch.Tensor):
    is_cpu = False


def test_an_error_of_a_call_on_the_card_names_that_call():
    planes = np.zeros((2, 2, 2), np.uint8)
    buffer = dp.ReplayBuffer(9, agents=2)
    rewards = [torch.tensor(value).as_subclass(OnCard) for value in (1.0, np.nan)]
    buffer.add(planes, [0, 0], rewards, planes, True)
    buffer.add(planes, [0, 0], [1.0, 2.0], planes, True)
    with pytest.raises(dp.DicomprepError, match="An earlier call.*finite"):
        buffer.sample(1)
    assert buffer.sample(1).reward.tolist() == [[1, 2]]
