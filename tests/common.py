"""Helpers that need no DICOM library, so that the tests in gpu/ can use them too."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


def noise(seed, shape=(24, 20), top=4096, dtype=np.uint16):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=240, **options)


def cli(*arguments, **options):
    result = python("-m", "dicomprep", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
