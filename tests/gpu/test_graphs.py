"""CUDA graphs: what refuses to be captured, and what a graph may read. The refusals also run on the stand-in."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import dicomprep as dp
from benchmarks.cuda_stand_in import standing_in, triton_driver
from tests.common import noise
from tests.engine.test_backends import needs_triton


@contextmanager
def capturing_on_a_card():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")  # since torch warns of an empty graph
        yield


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def capture(request):
    """A device, and a block in which it captures."""
    if request.param == "cuda":
        yield "cuda", capturing_on_a_card
    else:
        with standing_in() as gpu:
            yield "cpu", gpu.capturing


def test_whatever_draws_or_stores_on_the_host_refuses_to_be_captured(capture, cache, tmp_path):
    device, capturing = capture
    transform = dp.BatchTransform().to(device)
    augmenting = dp.BatchTransform(augment=dp.Augment(hflip=0.5)).to(device)
    zscore = dp.BatchTransform(zscore=True).to(device)
    buffer = dp.ReplayBuffer(9, transform, prioritized=True, seed=0, device=device)
    obs, next_obs = cache[:2], cache[2:4]
    on_device = torch.from_numpy(obs).to(device)
    buffer.add(obs[0], 0, 0, next_obs[0], False, extras={"state": 0})
    batch = buffer.sample(2)
    loader = iter(dp.Loader(cache, 2, transform=transform, device=device, prefetch=0))
    calls = [
        (lambda: buffer.sample(2), "out=batch"),
        (lambda: buffer.sample(2, out=batch), "out=batch"),
        (lambda: buffer.sample_sequences(2, 2), "out=batch"),
        (lambda: buffer.take([0]), "outside the graph"),
        (lambda: buffer.add(obs[0], 0, 0, next_obs[0], False, extras={"state": 0}), "out=batch"),
        (lambda: buffer.add_vector(obs, [0, 0], [0, 0], next_obs, [0, 0], extras={"state": [0, 0]}), "out=batch"),
        (lambda: buffer.update_priorities(batch.index, batch.reward), "out=batch"),
        (lambda: buffer.update_extras(batch.index, {"state": batch.action}), "out=batch"),
        (lambda: buffer.observe(obs[0]), "out=x"),
        (lambda: buffer.observe_vector(obs), "out=x"),
        (lambda: dp.Observer(None, transform).observe_vector(obs), "out=x"),
        (lambda: augmenting(on_device), "out=images"),
        (lambda: zscore(on_device), "out=images"),
        (lambda: transform(obs), "dp.Resident"),
        (lambda: transform.gather(cache, [0]), "dp.Resident"),
        (lambda: next(loader), "outside the graph"),
    ]
    buffer.save(tmp_path / "before")
    with capturing():
        for call, mend in calls:
            with pytest.raises(dp.DicomprepError, match=f"can't be captured in a CUDA graph.*{mend}"):
                call()
    buffer.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


@needs_triton
def test_the_table_of_a_captured_transform_is_never_written_again(cache):
    """The stand-in checks that at the end of its block."""
    with standing_in() as gpu, triton_driver() as launches:
        planes, transform = dp.Resident(cache, "cpu"), dp.BatchTransform(0, 1)
        with gpu.capturing(), pytest.raises(dp.DicomprepError, match="once before you capture"):
            transform.gather(planes, [0, 1])
        transform.gather(planes, [0, 1])
        with gpu.capturing():
            transform.gather(planes, [2, 3])
        for row in range(19):
            transform.gather(planes, [row, row + 1])
        assert (len(gpu.captured), len(launches)) == (1, 21)


@pytest.mark.gpu
def test_a_transform_that_draws_nothing_may_be_captured(cache):
    planes, transform = dp.Resident(cache, "cuda"), dp.BatchTransform(size=4).cuda()
    static = torch.from_numpy(cache[:2]).cuda()
    expected = transform(torch.from_numpy(cache[4:6]).cuda()), transform.gather(planes, [7, 8])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = transform(static), transform.gather(planes, [7, 8])
    for row in range(19):
        transform.gather(planes, [row, row + 1])
    static.copy_(torch.from_numpy(cache[4:6]))
    graph.replay()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.gpu
def test_a_graph_reads_what_was_refilled_while_the_host_runs_ahead():
    buffer = dp.ReplayBuffer(99, dp.BatchTransform(0, 1), prioritized=True, seed=0, device="cuda")
    frames = noise(0, (60, 4, 1, 1), 256, "u1").repeat(8, 2).repeat(8, 3)

    def add(step):
        greys = frames[step, :, 0, 0]
        buffer.add_vector(frames[step], greys, greys, frames[step + 1], np.zeros(4, bool))

    add(0)
    batch, x = buffer.sample(8), buffer.observe_vector(frames[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        read = torch.stack([(batch.obs[:, 0, 0, 0] * 255).round(), batch.action, batch.reward])
        seen = (x[:, 0, 0, 0] * 255).round()
    results = []
    for step in range(1, 59):
        torch.cuda._sleep(2_000_000)
        buffer.observe_vector(frames[step], out=x)
        buffer.sample(8, out=batch)
        graph.replay()
        buffer.update_priorities(batch.index, read[2])
        results.append((read.clone(), seen.clone(), batch.index.clone()))
        add(step)
    for step, (read, seen, index) in enumerate(results, 1):
        assert read.tolist() == [frames.reshape(240, -1)[index, 0].tolist()] * 3
        assert seen.tolist() == frames[step, :, 0, 0].tolist()
