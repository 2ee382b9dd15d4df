"""Streams, pinned buffers and launches, on a stand-in for CUDA that knows what is ordered before what."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
import torch

import dicomprep as dp
from benchmarks.cuda_stand_in import Stream, standing_in, triton_driver
from dicomprep.engine import pinned, transfer
from dicomprep.engine.backends import cpu
from dicomprep.replay import plane_pool
from tests.common import noise
from tests.engine.test_backends import needs_triton

GPU = torch.device("cpu")  # inside `standing_in`


@pytest.mark.parametrize("seed", range(3))
def test_no_write_of_a_frame_can_overtake_a_read_or_a_write_of_it(monkeypatch, seed):
    rng, uses = np.random.default_rng(seed), []

    def use(kind, addresses):
        uses.append((kind, set(addresses), set(gpu.current.past)))
        gpu.current.past.add(len(uses) - 1)

    def write(block, axis, places, values):
        if block.data_ptr() in [own.data_ptr() for own in buffer._store.pool._blocks]:
            use("write", [block[place].data_ptr() for place in places])
        return torch._C.TensorBase.index_copy_(block, axis, places, values)

    def overwrite(frame, words):
        use("write", [frame.data_ptr()])
        transfer.overwrite(frame, words)

    run = cpu.run
    monkeypatch.setattr(plane_pool, "overwrite", overwrite)
    monkeypatch.setattr(cpu, "run", lambda planes, *rest: use("read", planes.addresses.flat) or run(planes, *rest))
    monkeypatch.setattr(torch.Tensor, "index_copy_", write)
    with standing_in() as gpu:
        streams = [Stream(gpu) for _ in range(3)]
        buffer = dp.ReplayBuffer(3, dp.BatchTransform(0, 1), seed=0, history=2, device=GPU)
        step = 0
        for _ in range(90):
            gpu.current = streams[rng.integers(3)]
            obs = np.full((2, 2, 2), step, "u1")
            if step == 0 or rng.random() < 0.6:
                buffer.add_vector(obs, [step] * 2, [0, 0], obs + 1, [False, True], autoreset="disabled")
                if step % 2:
                    buffer.add(obs[0], step, 0, obs[0] + 1, True, env=2)
                assert (buffer.observe_vector(obs + 1)[..., 0, 0] * 255).round().tolist()[1] == [step + 1] * 2
                step += 1
            else:
                batch = buffer.sample(2)
                assert (batch.obs[:, -1, 0, 0] * 255).round().tolist() == batch.action.tolist()
    conflicts = [
        (number, first[0], second[0], second[2])
        for (number, first), (_, second) in combinations(enumerate(uses), 2)
        if first[1] & second[1] and "write" in (first[0], second[0])
    ]
    assert {conflict[1:3] for conflict in conflicts} == {("write", "read"), ("read", "write"), ("write", "write")}
    assert all(earlier in past for earlier, _, _, past in conflicts)


@pytest.mark.parametrize(("lag", "buffers"), [(0, 1), (7, 8)])
def test_pinned_buffers_are_kept_and_only_written_once_their_copy_has_finished(lag, buffers):
    with standing_in(lag) as gpu:
        sent = [transfer.upload([np.full(3, number), np.full(2, number / 2)], GPU) for number in range(200)]
        assert (len(gpu.pinned), gpu.uploads, gpu.waits) == (buffers, 200, 0)
    assert [(a[-1].item(), b[-1].item()) for a, b in sent] == [(number, number / 2) for number in range(200)]


def test_the_stand_in_notices_a_buffer_that_is_written_too_soon(monkeypatch):
    monkeypatch.setattr("benchmarks.cuda_stand_in.Event.query", lambda event: True)
    with pytest.raises(AssertionError, match="before its copy had finished"), standing_in():
        for number in range(2):
            transfer.upload([np.full(3, number)], GPU)


def test_each_thread_has_its_own_current_stream_in_the_stand_in():
    with standing_in() as gpu, ThreadPoolExecutor(1) as other:
        default = gpu.current
        with gpu.on(Stream(gpu)):
            assert gpu.current is not default
            assert other.submit(lambda: gpu.current).result() is default


def test_a_download_has_the_values_of_its_moment():
    with standing_in(lag=9):
        values = torch.zeros(4, dtype=torch.bfloat16)
        for _ in range(2):  # the second time, with the buffers of the first
            downloads = [transfer.Download(values.add_(1)) for _ in range(3)]
            arrived = [download.wait() for download in downloads]
            assert [array[0] - values[0].item() for array in arrived] == [-2, -1, 0]


@pytest.mark.parametrize("seed", range(20))
def test_arrays_of_any_forms_arrive_in_one_upload_and_can_be_refilled_and_saved(seed, tmp_path):
    rng = np.random.default_rng(seed)
    forms = [(rng.integers(0, 4, rng.integers(4)), rng.choice(["?", "u1", "i2", "f4", "i8"])) for _ in range(seed + 1)]
    first, second = ([np.asarray(rng.integers(2, size=shape)).astype(kind) for shape, kind in forms] for _ in range(2))
    with standing_in() as gpu:
        tensors = transfer.upload(first, GPU)
        torch.save(tensors, tmp_path / "saved")
        refilled = transfer.upload(second, GPU, into=transfer.Destination(tensors))
        assert gpu.uploads == 2 and all(one is other for one, other in zip(refilled, tensors, strict=True))
    for found, expected in zip([*torch.load(tmp_path / "saved"), *tensors], first + second, strict=True):
        assert found.numpy().dtype == expected.dtype and np.array_equal(found, expected)


def test_no_memory_is_kept_for_large_copies():
    with standing_in(0) as gpu:
        for _ in range(2):
            transfer.upload([np.zeros(pinned._MOST_BYTES + 1, "u1")], GPU)
        assert len(gpu.pinned) == 2


@needs_triton
def test_a_settled_launch_is_the_one_that_triton_would_make(monkeypatch):
    """Also where the pointers, the batch's size or its dtype change, for which Triton may compile another kernel."""
    from dicomprep.engine.backends.gpu import launch as backend

    start = backend.Launch.start

    def start_both_ways(launch, pool, table, out, lines, columns, stream):
        start(launch, pool, table, out, lines, columns, stream)
        launch.kernel[(len(out) * launch.programs,)](pool, table, out, lines, columns, **launch.arguments)

    monkeypatch.setattr(backend.Launch, "start", start_both_ways)
    memory = torch.zeros(999, dtype=torch.uint8)
    with standing_in() as gpu, triton_driver() as launches:
        for skipped, count, dtype in [(0, 2, "float32"), (1, 2, "float32"), (0, 1, "float32"), (0, 2, "float16")] * 2:
            gpu.current = Stream(gpu)
            planes = memory[skipped : skipped + 16 * count].view(count, 4, 4)
            transform = dp.BatchTransform(0, 1, dtype=dtype)
            room = torch.empty(99, dtype=transform.dtype)
            transform(planes)
            transform(planes, out=room[1 : 1 + 16 * count].view(count, 1, 4, 4))
        buffer = dp.ReplayBuffer(9, dp.BatchTransform(0, 1), device=GPU)
        buffer.add(noise(0, (4, 4), 256, "u1"), 0, 0, None, True)
        buffer.sample(2, out=buffer.sample(2))
    plain = [[id(value) if torch.is_tensor(value) else value for value in (*own[:6], *own[9:])] for own in launches]
    assert len(plain) == 36 and plain[::2] == plain[1::2]
    assert len({launch[4] for launch in plain}) >= 5  # so many kernels were compiled
