"""Helpers that need no DICOM library, so that the tests in gpu/ can use them too."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests/startup"
#: The PYTHONPATH of a process that imports from the tests.
WITH_TESTS = f"{STARTUP}{os.pathsep}{ROOT}"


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
    if arguments[:1] in (("embed",), ("predict",), ("evaluate",)) and not options:
        # The demo shows that torch loads in a new process.
        return in_this_process(ROOT / "dicomprep/__main__.py", *arguments)
    result = python("-m", "dicomprep", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def in_this_process(path, *arguments, cwd="."):
    """What `python` gives, for a script whose libraries would take seconds to load again."""
    command = [str(path), *map(str, arguments)]
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as end:
            status = end.code or 0
    return subprocess.CompletedProcess(command, status, out.getvalue(), err.getvalue())
