"""The fused kernels against plain torch, on random plans."""

import importlib.util

import numpy as np
import pytest
import torch

import dicomprep as dp
from dicomprep.engine.planes import TensorPlanes, to_words
from tests.builders import ROOT, noise, python

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def compare(backend, device, cases):
    rng = np.random.default_rng(0)
    for case in range(cases):
        dtype, channels = rng.choice(["u1", "u2"]), int(rng.choice([1, 3, 4]))
        shape, each = rng.integers(1, 36, 2), int(rng.choice([1, channels]))
        pool = torch.from_numpy(rng.integers(0, np.iinfo(dtype).max + 1, (6, *shape)).astype(dtype))
        places = rng.integers(6, size=(2, each))
        settings = {"mean": rng.random(channels), "std": 0.5 + rng.random(channels), "channels_last": case % 2 == 0}
        settings["dtype"] = torch.float16 if case % 5 == 4 else torch.float32
        if dtype == "u2" and rng.random() < 0.5:
            settings["windows"] = [(rng.uniform(0, 5000), 6000) for _ in range(channels)]
        if case % 3:
            settings["size"] = tuple(rng.integers(8, 20, 2))
            settings["augment"] = dp.Augment(hflip=0.5, vflip=0.5, rotate=40 * (case % 3 - 1), contrast=0.2)
        fused, plain = dp.BatchTransform(**settings, backend=backend), dp.BatchTransform(**settings, backend="torch")
        corners = rng.uniform(-0.3, 0.7, (2, 2)) * shape[::-1]
        boxes = np.hstack([corners, corners + rng.uniform(0.05, 1, (2, 2)) * shape[::-1]])
        warp = plain.draw(2, shape, boxes, rng) if case % 3 else None
        batch = torch.from_numpy(pool.numpy()[places])
        expected, fused = plain(batch, warp=warp), fused.to(device)
        gathered = fused._run(TensorPlanes.at(to_words(pool).to(device), places), warp)
        for found in (fused(batch, warp=warp), gathered):
            torch.testing.assert_close(found.cpu(), expected, atol=2e-3 if case % 5 == 4 else 1e-4, rtol=0)
    return cases


def test_the_cpu_kernel():
    compare("cpu", "cpu", 300)


@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize("size", [None, (220, 228), (223, 223)])
def test_large_outputs_equal_small_ones(each, size):
    """They are split over threads and, where whole cache lines fit, streamed."""
    batch = noise(0, (32, each, 212, 236), 65536)
    fused, plain = (dp.BatchTransform(size=size, backend=backend) for backend in ("cpu", "torch"))
    found = fused(batch, out=fused(batch).fill_(torch.nan))
    torch.testing.assert_close(found, plain(batch), atol=2e-4 if size else 1e-6, rtol=0)
    assert torch.equal(found[-1:], fused(batch[-1:]))


@needs_triton
def test_the_triton_kernel_in_its_interpreter():
    script = "from tests.engine.test_backends import compare; print(compare('triton', 'cpu', 24))"
    result = python("-c", script, env={"TRITON_INTERPRET": "1"}, cwd=ROOT)
    assert result.stdout.strip() == "24", result.stderr


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("words", "floats", "warp", "rotate"), [("u8", "fp32", 0, 0), ("i16", "bf16", 1, 0), ("u8", "fp16", 1, 1)]
)
def test_the_triton_kernel_compiles(capability, words, floats, warp, rotate):
    import triton
    from triton.backends.compiler import GPUTarget

    from dicomprep.engine.backends.gpu import transform_kernel

    constants = {"FAN": 3, "LANES": 4 * warp, "CHANNELS": 3, "GATHER": 1, "WARP": warp, "ROTATE": rotate, "BLOCK": 256}
    pointers = {"pool": f"*{words}", "places": "*i64", "table": "*fp32", "out": f"*{floats}"}
    if rotate:  # a launch turns arguments that equal 1 into constants
        constants |= {"area": 1, "out_area": 1}
    signature = {
        name: "constexpr" if name in constants else pointers.get(name, "i32") for name in transform_kernel.arg_names
    }
    source = triton.compiler.ASTSource(transform_kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_on_a_gpu(backend):
    compare(backend, "cuda", 60)
