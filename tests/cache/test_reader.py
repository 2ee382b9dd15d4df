import json
import pickle

import numpy as np
import pandas as pd
import pytest

import dicomprep as dp
from dicomprep.cache import shards
from tests.builders import SAMPLES, cached, column, dicom, write_images
from tests.common import noise, python, write


def test_rows_equal_preprocess_bit_for_bit(samples):
    assert len(samples) == 28
    for row, path in enumerate(column(samples, "path")):
        assert np.array_equal(samples[row], dp.preprocess(SAMPLES / path, samples.recipe)[0])


def test_ways_to_take_rows(samples):
    planes = np.stack(list(samples))
    for rows in (-1, slice(2, 9, 3), [5, 0, 5], np.array([[1, 2], [3, 4]], np.uint8)):
        assert np.array_equal(samples[rows], planes[rows])
    assert samples.take([]).shape == (0, 64, 64)
    samples[0][:] = 1
    assert np.array_equal(samples[0], planes[0])
    assert np.array_equal(pickle.loads(pickle.dumps(samples))[3], planes[3])


@pytest.mark.parametrize(("rows", "message"), [([28], "Row 28"), ([-1], "Row -1"), ([1.5], "whole"), ([True], "mask")])
def test_wrong_rows(samples, rows, message):
    with pytest.raises(dp.DicomprepError, match=message):
        samples.take(rows)


def test_statistics_come_from_the_index(samples):
    planes = samples[:] / 255
    assert samples.mean_std() == pytest.approx((planes.mean(), planes.std()), abs=1e-6)


def test_the_index_names_nobody_and_the_cache_is_barely_larger_than_its_planes(tmp_path):
    write_images(tmp_path / "in", 300, PatientName="Secret^Name", PatientBirthDate="19700101")
    cache = cached(tmp_path / "in", tmp_path / "out", dp.Recipe(64))
    assert "Secret" not in str(cache.index.to_pylist()) and "19700101" not in str(cache.index.to_pylist())
    assert sum(path.stat().st_size for path in cache.path.iterdir()) <= 1.02 * 300 * 64 * 64 + 65536


def test_many_shards_need_no_file_descriptors_and_read_with_numpy_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2 * 8 * 8)
    frames = noise(0, (200, 8, 8), 256, np.uint8)
    cache = cached(write(tmp_path / "a.dcm", dicom(frames)), tmp_path / "out", dp.Recipe(8, window="full"))
    files = sorted(cache.path.glob("*.npy"))
    assert len(files) == 100
    assert np.array_equal(np.concatenate([np.load(file) for file in files]), frames)
    assert pd.read_parquet(next(cache.path.glob("index-*.parquet")))["frame"].tolist() == list(range(200))
    script = (
        "import resource, sys, dicomprep as dp; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)); "
        "print(dp.Cache(sys.argv[1])[:].sum())"
    )
    assert python("-c", script, cache.path).stdout.strip() == str(frames.sum())


def test_a_short_or_missing_shard_is_an_error_and_not_a_signal(tmp_path):
    cache = cached(write_images(tmp_path / "in", 3), tmp_path / "out")
    shard = cache.path / "planes-00000.npy"
    shard.write_bytes(shard.read_bytes()[:-1])
    for action in (lambda: dp.Cache(cache.path), lambda: cache[0]):
        with pytest.raises(dp.DicomprepError, match="planes-00000.npy is truncated"):
            action()
    shard.unlink()
    with pytest.raises(dp.DicomprepError, match="planes-00000.npy is missing"):
        dp.Cache(cache.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "format version 4.*Upgrade"),
        ({"format": "other"}, "not a dicomprep cache"),
        ({"rows": "many"}, "damaged"),
        ({"shards": [{"file": "../x.npy", "length": 1, "checksum": ""}]}, "no name of a cache's file"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(tmp_path, samples, change, message):
    manifest = json.loads((samples.path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
    with pytest.raises(dp.DicomprepError, match=message):
        dp.Cache(tmp_path)
