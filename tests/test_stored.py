"""What users stored with a release opens in every later one. The files in stored/ are never made again."""

import json
import lzma
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dicomprep as dp
from tests.builders import cached, column, ct_slice, reasons, write

V1 = Path(__file__).parent / "stored/v1"
UNITS = np.arange(64).reshape(8, 8) + np.array([-100, 0, 100])[:, None, None]


def test_cache(tmp_path):
    cache = dp.Cache(shutil.copytree(V1 / "cache", tmp_path / "cache"))
    assert cache.recipe == dp.Recipe(8, window="hu") and dp.verify(cache.path).ok
    assert np.array_equal(dp.to_hu(cache[:]), UNITS)
    assert (column(cache, "patient_id"), column(cache, "KVP")) == (["007"] * 3, ["120.0"] * 3)
    assert reasons(cache) == {"copy.dcm": "duplicate", "notes.txt": "not-dicom"}
    assert [(stack.rows, stack.spacing) for stack in cache.stacks()] == [([2, 1, 0], 2)]
    grown = cached(write(tmp_path / "new", ct_slice(np.ones((8, 8), np.uint16), 2)), cache.path, cache.recipe)
    assert np.array_equal(dp.to_hu(grown[:]), [*UNITS, np.ones((8, 8))])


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


def test_pickled_objects(monkeypatch):
    """`images` are what that release made of the cache with `warp`, which its transform drew first."""
    monkeypatch.chdir(V1)
    stored = pickle.loads((V1 / "objects.pkl").read_bytes())
    cache, transform = dp.Cache("cache"), stored["transform"]
    assert transform(cache[:], warp=stored["warp"]).numpy() == pytest.approx(stored["images"], abs=1e-6)
    assert transform(cache[:]).numpy() == pytest.approx(stored["images"], abs=1e-6)  # an old seed gives the old result
    assert stored["warp"].move_masks(np.ones((3, 8, 8), bool)).shape == (3, 4, 4)
    assert (stored["recipe"], stored["view"]) == (dp.Recipe(8, window="hu"), dp.View(2, (0, 0, 4, 4)))
    assert next(iter(dp.Loader(cache, labels=stored["labels"]))).labels.tolist() == [1, 0, 1]
    assert stored["dataset"][1][1] == 0
    assert stored["env"].reset()[0].shape == (1, 4, 4) and stored["env"].step(4)[1] != 0


def test_pickled_loader(monkeypatch):
    """It had given one batch of one row. `rest` is what that release gave as its next pass."""
    monkeypatch.chdir(V1)
    stored = pickle.loads((V1 / "loader.pkl").read_bytes())
    for loader in (stored["loader"], pickle.loads(pickle.dumps(stored["loader"]))):
        assert [(batch.rows.item(), batch.labels.item()) for batch in loader] == stored["rest"]


def test_rows_that_would_now_come_out_differently_are_named_and_renewed(tmp_path):
    """Row 0 is a plain image and row 1 a sound JPEG-LS. Row 2 has GE's big-endian pixels, and row 3 an unknown syntax.

    Rows 4 to 7 are two time points of two slices, whose numbering runs against their Trigger Time.
    """
    folder = shutil.copytree(V1 / "outdated", tmp_path / "copy")
    cache = folder / "cache"
    manifest = json.loads((cache / "manifest.json").read_text())
    (cache / "manifest.json").write_text(json.dumps(manifest | {"sources": [str(tmp_path / "in")]}))
    assert (dp.verify(cache).outdated, dp.verify(cache).unchecked) == ([], [1, 2, 3, 4, 5, 6, 7])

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
