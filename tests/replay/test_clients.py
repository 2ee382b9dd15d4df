import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import dicomprep as dp
from dicomprep.replay.env import ACTIONS, FindTargetEnv
from dicomprep.replay.sb3 import PlaneBuffer, ResNetExtractor
from examples import torchrl_rows

TARGETS = {0: (2, 2, 14, 14), 1: (16, 10, 30, 24)}


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_the_environment_passes_check_env(samples, hu):
    for cache in (samples, hu):
        check_env(FindTargetEnv(cache, TARGETS, 16, render_mode="rgb_array"))


def test_an_episode_by_hand(samples):
    env, number = FindTargetEnv(samples, {3: (6, 14, 42, 50)}, 64, max_steps=2), list(ACTIONS).index
    assert np.array_equal(env.reset()[0][0], samples[3])
    _, reward, terminated, _, info = env.step(number("left"))
    assert info["view"].box == pytest.approx((-12.8, 0, 51.2, 64)) and not terminated
    assert reward == pytest.approx((8 - 4.8) / 64)
    _, reward, terminated, truncated, _ = env.step(number("zoom in"))  # 36 x 36 in 48 x 48: an overlap of 0.56
    assert reward > 1 and terminated and not truncated
    env.reset()
    assert [env.step(number("right"))[3] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("deep", [False, True])
def test_stable_baselines_dqn_learns_saves_and_loads(samples, hu, weights, tmp_path, deep):
    cache = hu if deep else samples
    envs = DummyVecEnv([lambda: FindTargetEnv(cache, {0: (0, 0, 1, 1)}, 16, max_steps=4)] * 2)
    agent = DQN(
        "CnnPolicy",
        envs,
        buffer_size=16,
        learning_starts=16,
        batch_size=4,
        seed=0,
        gamma=0.5,
        replay_buffer_class=PlaneBuffer,
        replay_buffer_kwargs={"n_steps": 2},
        policy_kwargs={
            "features_extractor_class": ResNetExtractor,
            "features_extractor_kwargs": {"weights": str(weights), "freeze": True},
        },
    )
    head = agent.q_net.q_net[0].weight.clone()
    agent.learn(32)
    assert not torch.equal(head, agent.q_net.q_net[0].weight)
    batch = agent.replay_buffer.sample(200)
    assert not batch.dones.any() and set(batch.discounts.ravel().tolist()) == {0.25, 0.5}  # only ever truncated

    obs, resnet = envs.reset(), dp.load_resnet(weights)
    resnet.fc = torch.nn.Identity()
    features = agent.q_net.extract_features(agent.policy.obs_to_tensor(obs)[0], agent.q_net.features_extractor)
    torch.testing.assert_close(features.cpu(), resnet(dp.BatchTransform()(obs)))

    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "agent", envs)
    loaded.load_replay_buffer(tmp_path / "buffer")
    torch.testing.assert_close(loaded.replay_buffer.sample(8)[:], agent.replay_buffer.sample(8)[:])
    assert np.array_equal(loaded.predict(obs, deterministic=True)[0], agent.predict(obs, deterministic=True)[0])
    assert loaded.learn(8, reset_num_timesteps=False).num_timesteps == 40


def test_torchrl_holds_rows_and_dicomprep_fetches_pixels(samples):
    buffer = torchrl_rows.make_buffer(samples, dp.BatchTransform(size=32), 100)
    buffer.extend(torchrl_rows.zooming_steps(samples))
    batch = buffer.sample(8)
    torch.testing.assert_close(batch["next", "pixels"], dp.BatchTransform()(samples.take(batch["row"])[:, :32, :32]))
    assert "pixels" not in buffer.storage[:]


def test_stacked_frames_reach_the_extractor(samples, weights):
    envs = VecFrameStack(DummyVecEnv([lambda: FindTargetEnv(samples, TARGETS, 16)]), 4)
    extractor = ResNetExtractor(envs.observation_space, str(weights)).eval()
    assert extractor(torch.from_numpy(envs.reset()) / 255).shape == (1, 512)
