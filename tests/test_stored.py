"""What users stored with a release opens in every later one. The files in stored/ are never made again."""

import json
import lzma
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import dicomprep as dp
from benchmarks.synthetic import write_cache
from dicomprep.replay.env import FindTargetEnv
from dicomprep.replay.sb3 import PrioritizedDQN, load_agent
from tests.builders import cached, column, ct_slice, dicom, reasons
from tests.common import write

V1 = Path(__file__).parent / "stored/v1"
UNITS = np.arange(64).reshape(8, 8) + np.array([-100, 0, 100])[:, None, None]
#: Its cache has three slices, 2 mm apart, of 100 * slice + 8 * y + x Hounsfield units in pixels of 1 mm.
V2 = V1.with_name("v2")
#: The formats of 0.2.0, mostly on that same cache.
V3 = V1.with_name("v3")
#: The formats that came after 0.2.0.
V4 = V1.with_name("v4")


def test_cache(tmp_path):
    cache = dp.Cache(shutil.copytree(V1 / "cache", tmp_path / "cache"))
    assert cache.recipe == dp.Recipe(8, window="hu") and dp.verify(cache.path).ok
    assert np.array_equal(dp.to_hu(cache[:]), UNITS)
    assert (column(cache, "patient_id"), column(cache, "KVP")) == (["007"] * 3, ["120.0"] * 3)
    assert reasons(cache) == {"copy.dcm": "duplicate", "notes.txt": "not-dicom"}
    assert [(stack.rows, stack.spacing) for stack in cache.stacks()] == [([2, 1, 0], 2)]
    grown = cached(write(tmp_path / "new", ct_slice(np.ones((8, 8), np.uint16), 2)), cache.path, cache.recipe)
    assert np.array_equal(dp.to_hu(grown[:]), [*UNITS, np.ones((8, 8))])


def test_images_for_one_slot_are_refused_where_the_index_lacks_the_days_of_their_series():
    cache = dp.Cache(V1 / "cache")
    sample = dp.Groups("modality", slots={"modality": ["CT"]})
    with pytest.raises(dp.DicomprepError, match=r"Row 0 shares its slot .* --renew"):
        dp.Loader(cache, sample=sample)
    assert next(iter(dp.Loader(cache, sample=sample, rows=[1]))).rows.tolist() == [[1]]


def test_replay_of_planes():
    """Four steps, of which step s shows s, acts s and earns s + 1. The last three have priorities 1, 2 and 4."""
    buffer = dp.ReplayBuffer.load(V1 / "planes.npz")
    batch = buffer.sample(8)
    slots = np.searchsorted([4, 5], 7 * np.random.default_rng(0).random(8))  # step 3 has wrapped round to slot 0
    assert batch.index.tolist() == np.array([3, 1, 2])[slots].tolist()
    expected = {1: ([0, 1], [2, 3], 3.5, 0.25, 1), 2: ([1, 2], [3, 4], 5, 0.25, 0.5), 3: ([2, 3], [3, 4], 4, 0.5, 0.25)}
    for i, step in enumerate(batch.index.tolist()):
        frames = batch.obs[i, :, 0, 0].tolist(), batch.next_obs[i, :, 0, 0].tolist()
        assert (*frames, batch.reward[i], batch.discount[i], batch.weight[i]) == expected[step]
        assert (batch.action[i], batch.extras["half"][i]) == (step, step / 2)
    assert buffer.observe(np.full((2, 2), 4, np.uint8))[0, :, 0, 0].tolist() == [3, 4]


def test_replay_of_views():
    batch = dp.ReplayBuffer.load(V1 / "views.npz", cache=V1 / "cache").sample(1)
    assert batch.next_obs[0, 0].numpy() == pytest.approx((UNITS[2, 4:, 4:] + 1024) * 8 / 65535)
    assert (batch.action.tolist(), batch.discount.tolist()) == ([[0.5, 1.5]], [0])


def test_checkpoint(tmp_path):
    """Its few weights pass the brightest of the four top left pixels on, as a mix of the three channels."""
    classifier = dp.Classifier.load(write(tmp_path / "m", lzma.decompress((V1 / "model.safetensors.xz").read_bytes())))
    assert (classifier.names, classifier.kind, classifier.recipe.window) == (["normal", "bleed"], "classes", "hu")
    assert classifier.transform.augment == dp.Augment(hflip=0.5)
    x = dp.BatchTransform(windows=["brain", "lung", (0, 200)], size=32)(dp.Cache(V1 / "cache")[:])
    feature = torch.einsum("bchw,c->bhw", x[..., :3:2, :3:2], torch.tensor([1.0, 2, 3])).amax((1, 2)) + 12
    assert classifier.predict(V1 / "cache")[:, 1] == pytest.approx((0.1 * feature - 1).sigmoid().numpy(), abs=1e-4)


def test_stable_baselines_buffer():
    """Three steps, of which step s shows s, acts s and earns s + 1. The last is terminal. n is 2, and gamma 0.5."""
    replay = pickle.loads((V1 / "sb3_buffer.pkl").read_bytes())
    obs, action, next_obs, done, reward, discount = (part.reshape(40, -1)[:, 0].tolist() for part in replay.sample(40))
    expected = {(0, 0, 2, 0, 2, 0.25), (1, 1, 3, 1, 3.5, 0), (2, 2, 3, 1, 3, 0)}
    assert set(zip(obs, action, next_obs, done, reward, discount, strict=True)) == expected
    frames = np.full((2, 1, 1, 2, 2), 9, np.uint8)
    replay.add(*frames, np.array([3]), np.ones(1), np.zeros(1), [{}])
    assert replay.size() == len(replay.buffer) == 4
    replay.reset()
    assert len(replay.buffer) == 0


def test_a_seed_gives_the_batch_that_it_gave():
    augment = dp.Augment(
        random_crop=True,
        scale=(0.5, 1),
        ratio=(0.8, 1.25),
        hflip=0.5,
        vflip=0.5,
        rotate=20,
        contrast=0.2,
        brightness=0.1,
    )
    images = dp.BatchTransform(0, 1, crop=4, augment=augment, seed=7)(dp.Cache(V1 / "cache")[:])
    assert images.numpy() == pytest.approx(np.load(V1 / "augmented.npy"), abs=1e-6)


def test_rows_that_would_now_come_out_differently_are_named_and_renewed(tmp_path):
    """Row 0 is a plain image and row 1 a sound JPEG-LS. Row 2 has GE's big-endian pixels, and row 3 an unknown syntax.

    Rows 4 to 7 are two time points of two slices, whose numbering runs against their Trigger Time.
    """
    folder = shutil.copytree(V1 / "outdated", tmp_path / "copy")
    cache = folder / "cache"
    manifest = json.loads((cache / "manifest.json").read_text())
    (cache / "manifest.json").write_text(json.dumps(manifest | {"sources": [str(tmp_path / "in")]}))
    assert (dp.verify(cache).outdated, dp.verify(cache).unchecked) == ([], list(range(8)))

    (folder / "in").rename(tmp_path / "in")
    verdict = dp.verify(cache)
    assert (verdict.ok, verdict.outdated, verdict.unchecked) == (True, [2, 3, 4, 5, 6, 7], [])
    assert "2-7" in str(verdict) and "--renew" in str(verdict)
    recipe = dp.Cache(cache).recipe
    assert "An earlier release read 8 files" in str(dp.ingest(tmp_path / "in", cache, recipe))
    assert dp.Cache(cache)[2][0, 0] == 0x0201

    assert "earlier release" not in str(dp.ingest(tmp_path / "in", cache, recipe, renew=True))
    renewed = dp.Cache(cache)
    assert (renewed[2][0, 0], renewed.rows.tolist()) == (0x0102, [0, 1, 2, 4, 5, 6, 7])
    assert [stack.rows for stack in renewed.stacks()][-2:] == [[6, 7], [4, 5]]
    assert dp.verify(cache).outdated == []


def test_masks():
    masks = dp.Masks.load(V2 / "masks.npz", V2 / "cache")
    expected = np.zeros((3, 2, 8, 8), bool)
    expected[0, 0, 1:3, 2:5] = True
    expected[2, 1, 4:, :1] = True
    assert masks.names == ["liver", "spleen"] and np.array_equal(masks.take(masks.rows), expected)


@pytest.mark.parametrize("folder", [V2, V3], ids=["version 1", "version 2"])
def test_replay_of_volume_views(folder):
    """From 2 x 2 voxels of 1 mm about (3, 4, 1) to as many of 2 mm about (4, 4, 3)."""
    batch = dp.ReplayBuffer.load(folder / "volumes.npz", cache=V2 / "cache").sample(1)
    before, after = (images[0, 0, 0].numpy() * 65535 / 8 - 1024 for images in (batch.obs, batch.next_obs))
    assert before == pytest.approx(np.array([[80.5, 81.5], [88.5, 89.5]]), abs=0.01)
    assert after == pytest.approx(np.array([[177, 179], [193, 195]]), abs=0.01)
    assert (batch.action.item(), batch.reward.item(), batch.discount.item()) == (2, 1.5, 0.5)


def test_checkpoints_of_version_2(tmp_path):
    """timm's network has the logits 0 and 1 for any image. The user's own gives twice the image's mean, plus 1."""
    named = dp.Classifier.load(write(tmp_path / "m", lzma.decompress((V2 / "named.safetensors.xz").read_bytes())))
    assert named.predict(V2 / "cache")[:, 1] == pytest.approx([np.e / (1 + np.e)] * 3)
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(1, 1))
    means = (np.array([31.5, 131.5, 231.5]) + 1024) * 8 / 65535
    for folder in (V2, V3):  # the second is of version 3
        own = dp.Classifier.load(folder / "own.safetensors", module)
        assert own.predict(V2 / "cache")[:, 0] == pytest.approx(2 * means + 1)


def stored_envs(name, cache):
    targets = {0: (1, 1, 4, 4), 1: (2, 2, 6, 6), 2: (4, 3, 7, 7)}
    observe = "pixels" if name == "planes" else "views"
    envs = DummyVecEnv([lambda: FindTargetEnv(cache, targets, 8, observe=observe, max_steps=4)])
    return VecFrameStack(envs, 3, channels_order="first") if name == "stacked" else envs


def check_agent(name, agent, envs):
    """values.json has what that release's agent made of one observation. It had taken 12 steps, or for PPO 16."""
    envs.seed(1)
    envs.reset()
    obs = agent.policy.obs_to_tensor(envs.step(np.array([4]))[0])[0]
    values = agent.policy.predict_values(obs) if name == "ppo" else agent.q_net(obs)
    assert values[0].tolist() == pytest.approx(json.loads((V2 / "values.json").read_text())[name], abs=1e-5)
    if name != "ppo":
        assert agent.replay_buffer.size() == 12
    assert agent.learn(8, reset_num_timesteps=False).num_timesteps == (24 if name == "ppo" else 20)


AGENTS = {"views": DQN, "stacked": PrioritizedDQN, "plain": DQN, "planes": DQN, "ppo": PPO}


@pytest.mark.filterwarnings("ignore:The algorithm's gamma")
@pytest.mark.parametrize("name", AGENTS)
def test_agents_and_their_buffers(name, monkeypatch):
    """The buffer of "views" has another gamma than its algorithm, and that of "plain" is Stable-Baselines3's own."""
    monkeypatch.chdir(V2)
    envs = stored_envs(name, "cache")
    agent = AGENTS[name].load(f"agent-{name}", envs, device="cpu")
    if name != "ppo":
        agent.load_replay_buffer(f"buffer-{name}")
    check_agent(name, agent, envs)


@pytest.mark.filterwarnings("ignore:The algorithm's gamma")
@pytest.mark.parametrize("name", AGENTS)
def test_agents_whose_cache_has_moved(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moved = shutil.copytree(V2 / "cache", tmp_path / "moved")
    envs = stored_envs(name, moved)
    buffer = None if name == "ppo" else V2 / f"buffer-{name}"
    check_agent(
        name, load_agent(AGENTS[name], V2 / f"agent-{name}", moved, envs, replay_buffer=buffer, device="cpu"), envs
    )


def test_replay_of_version_2():
    batch = dp.ReplayBuffer.load(V3 / "views.npz", cache=V2 / "cache").sample(1)
    assert (dp.to_hu(batch.next_obs[0].numpy()).tolist(), batch.reward.item()) == ([[200, 201], [208, 209]], 2)
    with pytest.raises(dp.DicomprepError, match="row 0 holds another image"):
        dp.ReplayBuffer.load(V3 / "views.npz", cache=V1 / "cache")


def test_a_checkpoint_of_version_3():
    """The logits are those that transformers gave for the model before it was saved."""
    classifier = dp.Classifier.load(V3 / "vit.safetensors")
    expected = [[-0.428652, 0.011318], [-0.517670, -0.093766], [-0.600028, -0.174834]]
    assert classifier.modalities == ["CT"] and classifier.predict(V2 / "cache") == pytest.approx(
        np.array(expected), abs=1e-5
    )


def test_an_agent_whose_stored_views_have_marks():
    envs = stored_envs("views", V2 / "cache")
    agent = load_agent(DQN, V3 / "agent", V2 / "cache", envs, replay_buffer=V3 / "buffer", device="cpu")
    stored = agent.replay_buffer.sample(20).observations.numpy()
    assert all(obs in envs.observation_space and obs[0] % 1 for obs in stored)


def test_mended_suv_air_and_slabs_are_named_and_renewed(tmp_path):
    """Row 0 is a plain CT, row 1 has wrapped air, and rows 2 to 5 are two slabs. The PET's weight is in grams."""
    for name, window, rows in (("ct", "hu", [1, 2, 3, 4, 5]), ("pet", "suv", [0])):
        folder = shutil.copytree(V2 / "outdated" / name, tmp_path / name)
        manifest = json.loads((folder / "cache/manifest.json").read_text())
        (folder / "cache/manifest.json").write_text(json.dumps(manifest | {"sources": [str(folder / "in")]}))
        assert dp.verify(folder / "cache").outdated == rows
        dp.ingest(folder / "in", folder / "cache", dp.Recipe(4, window=window), renew=True, progress=False)
        assert dp.verify(folder / "cache").outdated == []
    ct = dp.Cache(tmp_path / "ct/cache")
    assert (dp.to_hu(ct[1]).max(), [stack.rows for stack in ct.stacks()][2:]) == (-1000, [[2, 3], [4, 5]])
    assert dp.to_suv(dp.Cache(tmp_path / "pet/cache")[0]).max() == 2


def test_masks_of_version_2(tmp_path):
    masks = dp.Masks.load(V3 / "masks.npz", V2 / "cache")
    assert np.argwhere(masks.take(masks.rows)).tolist() == [[1, 0, y, x] for y in (2, 3) for x in (3, 4, 5)]
    dp.Masks.load(V2 / "masks.npz").save(tmp_path / "again.npz")
    assert dp.Masks.load(tmp_path / "again.npz", V2 / "cache").names == ["liver", "spleen"]


def test_a_cache_with_an_erasure_its_pseudonymised_copy_and_their_annotations(tmp_path):
    """Row n is of patient MRN{n}, who is 65 + 10 n years old. MRN1 was erased, and the copy has rows 0 and 3."""
    cache = dp.Cache(shutil.copytree(V3 / "erased", tmp_path / "cache"))
    copy = dp.Cache(V3 / "pseudonymised")
    planes = np.arange(64).reshape(8, 8) * np.arange(1, 5)[:, None, None]
    assert np.array_equal(cache[cache.rows], planes[[0, 2, 3]]) and np.array_equal(copy[copy.rows], planes[[0, 3]])
    assert (cache.select("PatientAge>80").tolist(), column(copy, "age")) == ([2, 3], [65, None, None, 90])
    write(tmp_path / "in/new.dcm", ct_slice(np.ones((8, 8), np.uint16), 0, PatientID="MRN1"))
    write(tmp_path / "in/old.dcm", dicom(planes[1].astype(np.uint8), WindowCenter=128, WindowWidth=256))
    assert dp.ingest(tmp_path / "in", cache.path, cache.recipe, progress=False).skipped == {"erased": 2}

    key = write(tmp_path / "secret.key", b"dicomprep-key-1:" + b"ab" * 32)
    key.chmod(0o600)
    dp.copy_cache(cache, tmp_path / "again", [0, 3], key=key)
    numbering = ["row", "path", "shard", "slot"]
    again = dp.Cache(tmp_path / "again").index.drop_columns(numbering).sort_by("age")
    assert again.to_pylist() == copy.records().drop_columns(numbering).to_pylist()
    assert dp.reveal_rows(cache, key, copy).tolist() == [0, -1, -1, 3]
    with pytest.raises(dp.DicomprepError, match=r"copy of dicomprep 0\.2\.0.*Delete it"):
        dp.copy_cache(cache, shutil.copytree(copy.path, tmp_path / "old"), [0, 3], key=key)
    assert dp.erase(tmp_path / "old", "MRN3", key=key).rows == [3]
    assert dp.Labels.load(V3 / "labels.npz", copy).rows.tolist() == [0, 3]

    assert dp.Labels.load(V3 / "labels.npz", cache).values.tolist() == [0, 1, 0]
    assert dp.Boxes.load(V3 / "boxes.npz", copy).take([3])[0].tolist() == [[3, 1, 8, 4]]
    file = shutil.copy(V3 / "split.csv", tmp_path)
    assert [rows.tolist() for rows in dp.split(cache, file=file)] == [[0, 2], [3]]
    dp.erase(cache, "MRN1")  # again, since that release kept nothing by which a split knows the patient's own line
    dp.split(cache, file=file)
    lines = [set(Path(path).read_text().split()) for path in (V3 / "split.csv", file)]
    assert sorted(line[:5] for line in lines[0] - lines[1]) == ["image", "keys,", "owner"]


def test_replay_of_planes_of_version_2():
    """Step s of environment e shows 10 e + s to one agent and 100 more to the other. The first earns s + 1.

    It holds steps 1 to 3 of both environments, with the priorities 1 and 2. The last step of the second was terminal.
    """
    buffer = dp.ReplayBuffer.load(V3 / "planes.npz")
    batch = buffer.take([2, 7])
    assert batch.obs[..., 0, 0].tolist() == [[[0, 1], [100, 101]], [[12, 13], [112, 113]]]
    assert batch.next_obs[..., 0, 0].tolist() == [[[2, 3], [102, 103]], [[13, 14], [113, 114]]]
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([[3.5, 0], [4, 1]], [[0.25, 0.25], [0, 0]])
    assert (batch.action.tolist(), batch.extras["half"].tolist()) == ([[1, 0], [3, 1]], [0.5, 1.5])
    runs = buffer.sample_sequences(99, 2)  # they were counted from the oldest step that was held
    assert set(zip(runs.index.tolist(), runs.weight.tolist(), strict=True)) == {(2, 1), (3, 0.5), (6, 1), (7, 0.5)}
    obs = np.uint8([[4, 104], [14, 114]])[..., None, None].repeat(2, 2).repeat(2, 3)
    buffer.add_vector(obs, [[4, 0]] * 2, [[5, 0]] * 2, obs + 1, [False] * 2, extras={"half": [2.0] * 2})
    assert buffer.take([6]).reward.tolist() == [[6.5, 0]]  # the first episode goes on
    with pytest.raises(dp.DicomprepError, match="from 3 to 8"):  # and the second environment was only reset
        buffer.take([9])


def test_views_that_were_kept_as_numbers(tmp_path):
    """They are of rows 0, 5, 63, 64 and 79 of a cache in which each row's number is its grey."""
    cache = write_cache(tmp_path, 2, [np.full((2, 2), row, np.uint8) for row in range(90)])
    observations = np.load(V3 / "observations.npy")
    assert [dp.Observer(cache)(obs).max() for obs in observations] == [0, 5, 63, 64, 79]
    assert (observations[:, 0] % 1 > 0).all()


def test_a_prioritised_agent_of_stacked_views_with_marks():
    """The values are those that the agent gave before it was saved."""
    envs = stored_envs("stacked", V2 / "cache")
    buffer = V3 / "buffer-stacked"
    agent = load_agent(PrioritizedDQN, V3 / "agent-stacked", V2 / "cache", envs, replay_buffer=buffer, device="cpu")
    envs.seed(1)
    envs.reset()
    values = agent.q_net(agent.policy.obs_to_tensor(envs.step(np.array([4]))[0])[0])
    assert values[0].tolist() == pytest.approx(
        [0.187946, 0.020878, -0.148286, -0.317939, -0.309862, -0.329057], abs=1e-5
    )
    assert agent.learn(8, reset_num_timesteps=False).replay_buffer.size() == 20


def test_a_loaders_state_folds_and_a_key(tmp_path):
    """The rows, folds and pseudonym are those that the release gave."""
    loader = dp.Loader(V2 / "cache", 1, shuffle=True, seed=5)
    loader.load_state_dict(json.loads((V3 / "loader.json").read_text()))
    assert [batch.rows.item() for batch in loader] == [2, 1]
    folds = dp.kfold(V3 / "erased", 3, seed=9, file=shutil.copy(V3 / "folds.csv", tmp_path))
    assert [held_out.tolist() for _, held_out in folds] == [[0], [3], [2]]
    key = write(tmp_path / "sample.key", (V3 / "sample.key").read_bytes())
    key.chmod(0o600)
    dp.copy_cache(V3 / "erased", tmp_path / "copy", [0], key=key)
    assert dp.Cache(tmp_path / "copy").records("patient_id")[0].to_pylist() == ["PHXCQJV2BF46T4L5T"]


def test_replay_of_version_3():
    """Frames of the greys 1 and 2 were shrunk to 2 x 2. The second step was terminal, and had no next_obs."""
    buffer = dp.ReplayBuffer.load(V4 / "planes.npz")
    buffer.add(np.full((8, 8), 8, np.uint8), 5, 0.0, np.full((8, 8), 9, np.uint8), False)
    batch = buffer.take(range(3))
    assert batch.obs.tolist() == [[[grey] * 2] * 2 for grey in (1, 2, 8)]
    assert (batch.next_obs[:, 0, 0].tolist(), batch.discount.tolist()) == ([2, 2, 9], [0.5, 0, 0.5])


def test_a_release_of_version_3_is_read_and_brought_up_to_date(tmp_path):
    """It has rows 0 and 3 of the cache with an erasure, with their labels, boxes and split, under the sample key."""
    release = dp.Cache(shutil.copytree(V4 / "release", tmp_path / "release"))
    key = write(tmp_path / "sample.key", (V3 / "sample.key").read_bytes())
    key.chmod(0o600)
    true_rows = dp.reveal_rows(V3 / "erased", key, release)
    planes = np.arange(64).reshape(8, 8) * np.arange(1, 5)[:, None, None]
    assert sorted(true_rows) == [0, 3] and np.array_equal(release[:], planes[true_rows]) and dp.verify(release.path).ok
    last = true_rows.argmax()
    assert dp.Boxes.load(release.path / "boxes.npz", release).take([last])[0].tolist() == [[3, 1, 8, 4]]
    assert dp.Labels.load(release.path / "labels.npz", release).values.tolist() == [0, 0]
    assert [true_rows[rows].tolist() for rows in dp.split(release, file=release.path / "split.csv")] == [[0], [3]]
    assert dp.copy_cache(V3 / "erased", release.path, key=key).added == 1
    assert dp.reveal_rows(V3 / "erased", key, release.path).tolist() == [*true_rows, 2]


def test_masks_of_version_3():
    """Each pixel stands for four of the source. The upper left one is of three classes, and the next of two."""
    masks = dp.Masks.load(V4 / "masks.npz")
    assert masks.take(0).astype(int).tolist() == [[[0, 1], [0, 0]], [[0, 1], [0, 0]], [[0, 0], [1, 0]]]
    assert masks.label_map().take(0).tolist() == [[3, 2], [3, 0]]
