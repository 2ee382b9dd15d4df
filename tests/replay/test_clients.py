import numpy as np
import pytest
import torch
from gymnasium import spaces, vector, wrappers
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import dicomprep as dp
from dicomprep.replay.env import ACTIONS, FindLandmarkEnv, FindTargetEnv
from dicomprep.replay.sb3 import NetworkExtractor, PlaneBuffer, PrioritizedDQN, ResNetExtractor
from dicomprep.replay.torchrl import RenderViews
from examples import torchrl_rows

TARGETS = {0: (2, 2, 14, 14), 1: (16, 10, 30, 24)}


@pytest.mark.filterwarnings("ignore:.*not having a spec")
def test_the_environment_passes_check_env(samples, hu):
    for cache in (samples, hu):
        check_env(FindTargetEnv(cache, TARGETS, 16, render_mode="rgb_array"))
    check_env(FindTargetEnv(samples, TARGETS, observe="views", aspect=True, stop=True))
    for observe in ("views", "pixels"):
        check_env(
            FindLandmarkEnv(
                hu, {0: (9, 9, 1)}, 5, rotate=20, scale=(0.9, 1.1), observe=observe, render_mode="rgb_array"
            )
        )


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


def test_several_targets_aspect_and_stopping(study):
    table = {"file": ["xray"] * 2, "x": [0, 2], "y": [0, 0], "w": [1, 12], "h": [1, 12]}
    env = FindTargetEnv(study, dp.join_boxes(study, table, tuple("xywh")), 8, overlap=0.9, aspect=True, stop=True)
    env.reset()
    assert env.step(env.actions.index("stop"))[1:3] == (-1, True)
    env.reset()
    *_, terminated, _, info = env.step(env.actions.index("narrower"))
    assert (info["view"], info["is_success"], terminated) == (dp.View(8, (2, 0, 14, 12)), True, False)
    assert env.step(env.actions.index("stop"))[1:3] == (1, True)


def test_a_walker_who_knows_the_way_goes_through_the_levels_to_the_landmark(hu):
    env, goal = FindLandmarkEnv(hu, {0: (20, 9, 1.5)}, 3, levels=((3, 6), (1, 1))), np.array([20, 9, 1.5])
    info, truncated, spacings = env.reset(seed=0)[1], False, []
    while not truncated:
        way = goal - info["view"].centre
        axis = np.abs(way).argmax()
        *_, truncated, info = env.step(2 * axis + (way[axis] < 0))
        spacings.append(info["view"].spacing)
    assert info["is_success"] and info["distance"] < 2 and (spacings[0], spacings[-1]) == (3, 1)


@pytest.mark.parametrize("kind", [vector.SyncVectorEnv, vector.AsyncVectorEnv])
@pytest.mark.parametrize("volumes", [False, True])
def test_actors_send_only_views(hu, kind, volumes):
    def make(observe="views"):
        if volumes:
            return FindLandmarkEnv(hu, {0: (9, 9, 1)}, 4, rotate=30, max_steps=3, observe=observe)
        return FindTargetEnv(hu, TARGETS, 4, max_steps=3, observe=observe)

    envs, twin = kind([make] * 2), make("pixels")
    buffer = dp.ReplayBuffer(99, cache=hu, size=(4, 4, 4) if volumes else 4)
    obs, _ = envs.reset(seed=0)
    for _ in range(5):
        next_obs, *outcome = envs.step([1, 3])
        buffer.add_vector(obs, [1, 3], outcome[0], next_obs, *outcome[1:])
        obs = next_obs
    envs.close()
    first = buffer.take([0])
    assert obs.nbytes <= 128 and len(buffer) == 8
    assert np.array_equal(first.obs, twin.reset(seed=0)[0]) and np.array_equal(first.next_obs, twin.step(1)[0])


def small_policy(cache, **settings):
    def network(channels):
        return torch.nn.Sequential(torch.nn.Conv2d(channels, 2, 4, 4), torch.nn.Flatten())

    settings = {"network": network, "cache": cache, "size": 8} | settings
    return {"features_extractor_class": NetworkExtractor, "features_extractor_kwargs": settings, "net_arch": [8]}


def with_a_vector(env):
    space = spaces.Dict(view=env.observation_space, age=spaces.Box(0, 9, (2,)))
    return wrappers.TransformObservation(env, lambda obs: {"view": obs, "age": obs[1:3] % 9}, space)


@pytest.mark.parametrize("case", ["DQN", "priorities", "SAC", "dict", "history"])
def test_stable_baselines_on_views(samples, tmp_path, case):
    """Its own buffer, fed the same steps, must hold the same transitions."""

    def make():
        env = FindTargetEnv(samples, TARGETS, observe="views", max_steps=5)
        if case == "SAC":
            return wrappers.TransformAction(env, lambda action: int(action[0] * 2.9 + 3), spaces.Box(-1, 1, (1,)))
        return with_a_vector(env) if case == "dict" else env

    def trained(algorithm, **options):
        envs = DummyVecEnv([make] * 2)
        envs = VecFrameStack(envs, 3, channels_order="first") if case == "history" else envs
        policy = "MultiInputPolicy" if case == "dict" else "MlpPolicy"
        settings = {"learning_starts": 40, "batch_size": 4, "buffer_size": 99, "seed": 0}
        return algorithm(policy, envs, policy_kwargs=small_policy(samples), **settings, **options).learn(40)

    def transitions(agent):
        batch = agent.replay_buffer.sample(800)
        parts = [value for part in batch[:5] for value in (part.values() if isinstance(part, dict) else [part])]
        return set(map(tuple, torch.cat([part.flatten(1).float() for part in parts], dim=1).tolist()))

    algorithm = {"SAC": SAC, "priorities": PrioritizedDQN}.get(case, DQN)
    agent = trained(
        algorithm, replay_buffer_class=PlaneBuffer, replay_buffer_kwargs={"history": 3} if case == "history" else {}
    )
    assert transitions(agent) == transitions(trained(SAC if case == "SAC" else DQN))
    before = torch.nn.utils.parameters_to_vector(agent.policy.parameters())
    agent.learn(16, reset_num_timesteps=False).save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = algorithm.load(tmp_path / "agent", agent.env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert transitions(loaded) == transitions(agent) or case == "priorities"
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(loaded.policy.parameters()))
    if case == "priorities":
        assert loaded.replay_buffer.buffer.sample(200).weight.min() < 0.9


def test_stable_baselines_traps(samples, weights):
    env = FindTargetEnv(samples, TARGETS, 36)
    with pytest.raises(dp.DicomprepError, match="gamma is 0.5"):
        DQN(
            "CnnPolicy",
            env,
            gamma=0.5,
            buffer_size=9,
            replay_buffer_class=PlaneBuffer,
            replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99},
        )
    with pytest.warns(UserWarning, match="augment"):
        extractor = ResNetExtractor(
            env.observation_space, str(weights), dp.BatchTransform(augment=dp.Augment(rotate=90))
        )
    obs = torch.from_numpy(env.reset()[0])[None] / 255
    assert torch.equal(extractor.train()(obs), extractor.eval()(obs))


def test_torchrl_draws_once_for_both_observations(samples):
    buffer = torchrl_rows.make_buffer(samples, dp.BatchTransform(augment=dp.Augment(hflip=0.5), seed=0), 100)
    steps = torchrl_rows.zooming_steps(samples)[:1]
    steps["next", "box"] = steps["box"]
    buffer.extend(steps)
    batch = buffer.sample(40)
    assert torch.equal(batch["pixels"], batch["next", "pixels"]) and len(batch["pixels"].unique(dim=0)) == 2


def test_torchrl_slices_of_volume_views_share_a_draw(hu):
    transform = dp.BatchTransform(0, 1, augment=dp.Augment(rotate=90), seed=0)
    view = torch.tensor([0, 9, 9, 1, 1, 1, 1, *np.eye(3).ravel()], dtype=torch.float32).repeat(12, 1)
    render = RenderViews(hu, transform, (2, 4, 4), ["view"], ["pixels"], same_for="episode")
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(12), sampler=SliceSampler(slice_len=3, traj_key="episode"), transform=render
    )
    buffer.extend(TensorDict({"view": view, "episode": torch.arange(12) // 4}, [12]))
    batch = buffer.sample(60)
    assert batch["pixels"].shape == (60, 1, 2, 4, 4) and len(batch["pixels"].unique(dim=0)) == 3
