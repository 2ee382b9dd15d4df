"""The examples and the GPU benchmark in miniature."""

import importlib.util
import re

import numpy as np
import pytest

import dicomprep as dp
from examples.phantoms import write_samples
from tests.builders import ROOT, SAMPLES, python, tree


def test_the_samples_are_what_their_script_makes(tmp_path):
    write_samples(tmp_path)
    assert tree(tmp_path).keys() == tree(SAMPLES).keys()
    assert (tmp_path / "labels.csv").read_text() == (SAMPLES / "labels.csv").read_text()
    made, shipped = (dp.preprocess(sorted(folder.rglob("*.dcm"))) for folder in (tmp_path, SAMPLES))
    assert np.array_equal(made, shipped)
    assert sum(map(len, tree(SAMPLES).values())) < 3e6


def test_finetune(weights, tmp_path):
    result = python(ROOT / "examples/finetune.py", "--weights", weights, "--epochs", 1, cwd=tmp_path)
    assert "Accuracy on 4 images" in result.stdout, result.stderr
    assert dp.Classifier.load(tmp_path / "model.safetensors").names == ["mass", "normal"]


@pytest.mark.parametrize("resnet", [False, True])
def test_dqn(weights, resnet):
    result = python(ROOT / "examples/dqn.py", "--steps", 6, "--phantoms", 5, *["--resnet", weights] * resnet)
    assert re.search(r"random policy \d+%\s+DQN +\d+%", result.stdout), result.stderr


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
def test_the_gpu_benchmark_runs_without_pydicom():
    script = "import sys; sys.modules['pydicom'] = None; from benchmarks.gpu import main; main()"
    result = python("-c", script, env={"TRITON_INTERPRET": "1"}, cwd=ROOT)
    assert result.stdout.count("through Loader") == 1, result.stderr
