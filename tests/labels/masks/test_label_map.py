"""Masks as one integer for each pixel, and as an array that stays packed."""

import pickle

import nibabel
import numpy as np
import pytest
import torch

import dicomprep as dp
from benchmarks.synthetic import write_cache
from dicomprep.labels.masks.mask_array import MaskArray
from tests.stacks import SmoothStack


@pytest.fixture
def cache(tmp_path):
    return SmoothStack(np.random.default_rng(0), tilt=0, slices=3, shape=(2, 6)).write_planes(tmp_path / "cache")


@pytest.fixture
def masks(cache):
    """In the last row, the tumour lies in the liver."""
    dense = np.zeros((3, 3, 2, 6), bool)
    dense[2, 0, :, 1:3] = dense[:, 1, :, :4] = dense[:, 2, :, 5] = True
    return dp.join_masks(cache, dense, ["tumour", "liver", "spleen"])


def test_classes_that_overlap_need_an_order(cache, masks):
    with pytest.raises(dp.DicomprepError, match=r"'tumour' and 'liver' overlap in row 2.*order="):
        masks.label_map()
    with pytest.raises(dp.DicomprepError, match="overlap"):
        masks.label_map(order="spleen")
    for order, line in (("tumour", [2, 1, 1, 2, 0, 3]), (["tumour", "liver"], [2, 2, 2, 2, 0, 3])):
        label_map = masks.label_map(order=order)
        loader = pickle.loads(pickle.dumps(dp.Loader(cache, labels=label_map)))
        assert label_map.take(2)[0].tolist() == next(iter(loader)).labels[2, 0].tolist() == line
        assert label_map.names == masks.names


@pytest.mark.parametrize(("order", "problem"), [("tumor", "'tumor'.*tumour"), (["liver", "liver"], "twice")])
def test_an_order_names_classes(masks, order, problem):
    with pytest.raises(dp.DicomprepError, match=problem):
        masks.label_map(order)


def test_a_slab_needs_the_order_of_all_classes(cache, masks):
    with pytest.raises(dp.DicomprepError, match="slab.*order=masks.names"):
        dp.Loader(cache, labels=masks.label_map("tumour"), sample=dp.Slices(1, slab=3))


def test_a_label_map_stands_wherever_masks_do(cache, masks, tmp_path):
    label_map = masks.label_map("tumour")
    dp.export_masks(cache, cache.rows, label_map, tmp_path / "a.nii")
    assert np.asarray(nibabel.load(tmp_path / "a.nii").dataobj)[:, 0, 2].tolist() == [2, 1, 1, 2, 0, 3]
    (batch,) = dp.Loader(cache, labels=label_map, sample=dp.Patches(2, 0.1, count=8, foreground=1))
    assert torch.nn.functional.cross_entropy(torch.zeros(8, 4, 2, 2, 2), batch.labels) == pytest.approx(np.log(4))
    assert batch.labels.flatten(1).any(dim=1).all()
    other = write_cache(tmp_path / "other", cache.recipe, cache[:] + 1, lambda row: {"sop_uid": f"1.{row}"})
    with pytest.raises(dp.DicomprepError, match="masks were joined to another cache"):
        dp.Loader(other, labels=label_map)


def test_a_batch_that_cant_fit_and_a_device_that_isnt_there_are_refused(cache, masks):
    with pytest.raises(dp.DicomprepError, match="batch needs.*is free"):
        next(iter(dp.Loader(cache, 64, labels=masks, sample=dp.Patches(2048, count=64))))
    with pytest.raises(dp.DicomprepError, match="'cuda:99' is not available"):
        dp.Loader(cache, labels=masks, device="cuda:99", keep="device")


@pytest.mark.parametrize("as_bits", [False, True])
def test_packed_masks_behave_as_their_array(as_bits):
    rng = np.random.default_rng(0)
    labels = rng.integers(12, size=(3, 1, 4, 5), dtype=np.uint8)
    dense = rng.random((3, 11, 4, 5)) < 0.3 if as_bits else labels == np.arange(1, 12)[:, None, None]
    packed = MaskArray(np.packbits(dense, axis=1, bitorder="little") if as_bits else labels, 11, as_bits)
    every = np.s_
    keys = [1, -1, every[::-1], every[:, 9], every[1, 2:9:3, 1], every[:, 0, [1, 2], 1:], every[0, :, [1, 2]]]
    for key in [
        *keys,
        every[..., 2],
        every[[0, 2]],
        every[:, [1, 3]],
        every[None],
        every[0, 1, 2, 3],
        every[:0],
        dense,
    ]:
        assert np.array_equal(packed[key], dense[key]), key
    assert np.array_equal(list(packed), dense) and np.array_equal(~packed | dense, np.ones_like(dense))
    assert (packed.shape, packed.sum(), np.count_nonzero(packed)) == (dense.shape, dense.sum(), dense.sum())
    with pytest.raises(dp.DicomprepError, match="in place"):
        packed &= dense
