"""The property tests of the back ends and of replay, on a GPU."""

import pytest

from tests.engine.test_backends import compare, compare_volumes
from tests.engine.test_mask_kernels import compare_patches, compare_planes
from tests.engine.test_score_kernels import compare_stitching
from tests.replay.test_model import compare_deferred_calls, compare_with_a_list
from tests.replay.test_vectors import KINDS, compare_with_single_steps

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_kernels_equal_plain_torch_on_the_cpu(backend, tmp_path):
    assert compare(backend, "cuda", 60, tmp_path) and compare_volumes(backend, "cuda", 12, tmp_path)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_masks_and_label_maps(backend, tmp_path):
    assert compare_planes(backend, "cuda", 15, tmp_path) and compare_patches(backend, "cuda", 10, tmp_path)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_stitching(backend, tmp_path):
    assert compare_stitching(backend, "cuda", 10, tmp_path)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["planes", "views", "volumes"])
def test_replay_equals_a_naive_list(seed, kind, tmp_path):
    compare_with_a_list(seed, kind, tmp_path, "cuda")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_vectors_equal_single_steps_and_refilled_batches_equal_new_ones(seed, kind, tmp_path):
    compare_with_single_steps(seed, kind, tmp_path, "cuda")


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("vector", [False, True])
def test_cuda_tensors_are_stored_later_but_alike(vector, size):
    compare_deferred_calls("cuda", vector, size)
