"""Fixtures import the DICOM libraries only when they are used, since the tests in gpu/ must do without them."""

import gc
import os

import pytest
import torch

import dicomprep as dp
from tests.common import STARTUP, noise, write


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that was imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


def pytest_configure():
    # A test that names a bucket without the mock server stays on loopback all the same.
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))


@pytest.fixture(scope="session", autouse=True)
def warm_server():
    from tests.warm import LentServer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dicomprep.pipeline.forkserver.start", LentServer)
        yield
    LentServer.dismiss()


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """sample_data/ at 64 pixels: 16 radiographs and then 12 CT slices. Tests must not change it."""
    from tests.builders import SAMPLES, cached

    return cached(SAMPLES, tmp_path_factory.mktemp("samples"), dp.Recipe(size=64))


@pytest.fixture(scope="session")
def hu(tmp_path_factory):
    """Two stacks of noise in Hounsfield units: rows 0 to 3 in spatial order, and rows 4 to 6 against it."""
    from tests.builders import cached, ct_slice

    folder = tmp_path_factory.mktemp("hu")
    for row, (series, z) in enumerate([(1, 0), (1, 1), (1, 2), (1, 3), (2, 2), (2, 1), (2, 0)]):
        data = ct_slice(noise(row, (32, 32), 2000), z, SeriesInstanceUID=f"1.{series}", RescaleIntercept=-1000)
        write(folder / "in" / f"{row}.dcm", data)
    return cached(folder / "in", folder / "cache", dp.Recipe(size=32, window="hu"))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """At their own size: rows 0 to 3 are Ann's CT, rows 4 to 7 are Bob's, and row 8 is a radiograph."""
    from tests.annotations import SHAPE, write_study
    from tests.builders import cached

    folder = tmp_path_factory.mktemp("study")
    return cached(write_study(folder / "in"), folder / "cache", dp.Recipe(SHAPE))


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """Chest phantoms with the faults of `tests.quality.faulty.FAULTS`."""
    from tests.builders import cached
    from tests.quality.faulty import write_faulty

    folder = tmp_path_factory.mktemp("faulty")
    return cached(write_faulty(folder / "in"), folder / "cache", dp.Recipe(96))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The whole corpus under the recipe of its expected planes."""
    from tests.builders import CORPUS, cached

    recipe = dp.Recipe(size=64, fit="stretch", dtype="uint16", window="auto")
    return cached(CORPUS, tmp_path_factory.mktemp("corpus"), recipe, workers=2)


@pytest.fixture(scope="session")
def pretrained():
    try:
        return dp.load_resnet("timm/resnet18.a1_in1k")
    except dp.DicomprepError as error:
        pytest.skip(f"the pretrained weights can't be had: {error}")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A file of seeded random ResNet-18 weights, for tests that need no network."""
    import torchvision
    from safetensors.torch import save_file

    path = tmp_path_factory.mktemp("weights") / "random.safetensors"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_file(torchvision.models.resnet18(num_classes=10).state_dict(), path)
    return path
