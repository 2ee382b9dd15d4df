"""What only a real GPU can show: streams, pinned memory, large offsets and the choice of back end."""

import os

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import dicomprep as dp
from benchmarks.synthetic import write_cache
from dicomprep.batches.transform import IMAGENET_MEAN, IMAGENET_STD
from tests.common import ROOT, cli, noise, python

pytestmark = pytest.mark.gpu


def normalised(planes, top=255):
    return F.normalize(
        torch.as_tensor(planes.astype(float))[:, None].expand(-1, 3, -1, -1) / top, IMAGENET_MEAN, IMAGENET_STD
    )


def stall():
    """Keep the current stream busy for some milliseconds, so that the host runs far ahead of it."""
    torch.cuda._sleep(10_000_000)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "within"), [(torch.float32, 1e-5), (torch.float64, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)]
)
def test_every_uint16_value(dtype, within, channels_last):
    planes = np.arange(65536, dtype=np.uint16).reshape(2, 128, 256)
    transform = dp.BatchTransform(dtype=dtype, channels_last=channels_last).cuda()
    for batch in (planes, torch.from_numpy(planes).cuda()):
        found = transform(batch, out=transform(batch).fill_(torch.nan))
        assert found.is_contiguous() != channels_last
        torch.testing.assert_close(found.cpu().double(), normalised(planes, 65535), atol=within, rtol=0)


def test_large_crops_equal_torchvision():
    planes, boxes = noise(0, (3, 1024, 1024), 256, np.uint8), [(0, 0, 1024, 1024), (700, 3, 924, 227), (5, 9, 105, 909)]
    found = dp.BatchTransform(size=224).cuda()(planes, boxes).cpu().double()
    for image, whole, (x0, y0, x1, y1) in zip(found, normalised(planes), boxes, strict=True):
        torch.testing.assert_close(
            image, F.resized_crop(whole, y0, x0, y1 - y0, x1 - x0, (224, 224)), atol=2e-4, rtol=0
        )


def test_the_largest_box_reads_only_the_plane():
    planes, box = np.full((1, 512, 512), 255, np.uint8), (-65536, -65536, 65536, 65536)
    found = dp.BatchTransform([0], [1], size=1).cuda()(planes, box).item()
    assert found == pytest.approx((512 * (1 - 256 / 131072) / (0.75 * 131072)) ** 2, rel=1e-2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_batches_of_more_than_two_billion_values(channels_last):
    if torch.cuda.mem_get_info()[0] < 17e9:
        pytest.skip("this needs 17 GB on the GPU")
    planes, last = (
        torch.zeros((2100, 1024, 1024), dtype=torch.uint8, device="cuda"),
        noise(1, (1, 1024, 1024), 256, "u1"),
    )
    planes[-1:] = torch.from_numpy(last)
    found = dp.BatchTransform(dtype="float16", channels_last=channels_last).cuda()(planes)[-1:]
    torch.testing.assert_close(found.cpu().double(), normalised(last), atol=1e-3, rtol=0)


@pytest.mark.parametrize("keep", ["disk", "device"])
def test_a_slow_consumer_gets_whole_batches(cache, keep):
    """Each batch is read on the GPU long after the host has dropped it and made the next ones."""
    loader = dp.Loader(cache, 2, True, dp.BatchTransform(), "cuda", labels=np.arange(20), keep=keep)
    seen = []
    for _ in range(3):
        for batch in loader:
            stall()
            seen.append((batch.images.clone(), batch.labels.clone(), batch.rows))
    for images, labels, rows in seen:
        torch.testing.assert_close(images.cpu().double(), normalised(cache.take(rows)), atol=1e-5, rtol=0)
        assert labels.tolist() == rows.tolist()


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_sample_is_not_changed_by_the_adds_that_follow(device):
    buffer, batches = dp.ReplayBuffer(2, dp.BatchTransform([0], [1]).cuda(), seed=0, device=device), []
    for step in range(40):
        buffer.add(np.full((64, 64), step, np.uint8), step, 0.0, np.full((64, 64), step + 1, np.uint8), False)
        stall()
        batches.append(buffer.sample(4))
    for batch in batches:
        assert ((batch.obs * 255).round() == batch.action[:, None, None, None]).all()
        assert ((batch.next_obs * 255).round() == batch.action[:, None, None, None] + 1).all()


def test_actors_and_the_learner_each_on_a_stream_of_their_own():
    """Whoever stalls, a sample shows neither a frame that is yet to be written, nor one that was written later."""
    buffer, batches = dp.ReplayBuffer(2, dp.BatchTransform([0], [1]), seed=0, device="cuda"), []
    *actors, learner = (torch.cuda.Stream() for _ in range(3))
    for step in range(60):
        with torch.cuda.stream(actors[step % 2]):
            if step % 3 == 0:
                stall()
            buffer.add(np.full((64, 64), step, np.uint8), step, 0.0, np.full((64, 64), step + 1, np.uint8), False)
        with torch.cuda.stream(learner):
            if step % 3 == 1:
                stall()
            batches.append(buffer.sample(4))
    torch.cuda.synchronize()
    for batch in batches:
        assert ((batch.obs * 255).round() == batch.action[:, None, None, None]).all()
        assert ((batch.next_obs * 255).round() == batch.action[:, None, None, None] + 1).all()


def test_a_view_of_a_whole_uint16_plane_is_that_plane(tmp_path):
    planes = noise(0, (1, 224, 224), 65536)
    cache = write_cache(tmp_path, dp.Recipe(224, dtype="uint16"), planes)
    assert np.array_equal(dp.ReplayBuffer(1, cache=cache, device="cuda").observe(dp.View(0)).cpu(), planes)


def test_compiled_with_a_model():
    planes, transform = noise(2, (2, 40, 40), 65536), dp.BatchTransform(crop=32).cuda()
    found = torch.compile(transform, fullgraph=True)(torch.from_numpy(planes).cuda())
    torch.testing.assert_close(found.cpu().double(), normalised(planes[:, 4:36, 4:36], 65535), atol=1e-5, rtol=0)


@pytest.mark.parametrize("compiler", [True, False])
def test_the_default_is_triton_unless_that_cannot_run(compiler, tmp_path):
    script = """
import numpy as np, torch, dicomprep as dp
from dicomprep.engine.backends import plain
calls, run = [], plain.run
plain.run = lambda *arguments: calls.append(run(*arguments))
transform = dp.BatchTransform().cuda()
print([round(transform(np.full((1, 4, 4), 255, "u1"))[0, 0, 0, 0].item(), 4) for _ in range(2)], len(calls))
"""
    broken = {"CC": os.devnull, "TRITON_CACHE_DIR": str(tmp_path)}
    result = python("-c", script, env={} if compiler else broken, cwd=ROOT)
    assert result.stdout.strip() == f"[2.2489, 2.2489] {1 if compiler else 2}", result.stderr
    assert result.stderr.count("Triton can't run") == (not compiler)


def test_features_equal_those_of_the_cpu(cache, weights, tmp_path):
    for device in ("cpu", "cuda"):
        flags = ("-o", tmp_path / f"{device}.npy", "--weights", weights, "--device", device)
        assert cli("embed", cache.path, *flags, env={"NVIDIA_TF32_OVERRIDE": "0"}).returncode == 0
    assert np.load(tmp_path / "cuda.npy") == pytest.approx(np.load(tmp_path / "cpu.npy"), abs=1e-3)
