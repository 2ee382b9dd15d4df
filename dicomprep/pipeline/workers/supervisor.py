"""Running batches in a worker process, so that a decoder which crashes or hangs costs only its file.

Workers are plain subprocesses. Unlike those of `multiprocessing`, they never import the caller's script.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dicomprep.errors import DicomprepError, Skip
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.sources.items import Item

COMMAND = [sys.executable, "-P", "-m", "dicomprep.pipeline.workers.worker"]
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"), "1")


def check_platform() -> None:
    if not hasattr(signal, "SIGALRM"):
        raise DicomprepError("Ingest needs POSIX signals to guard its workers: use Linux, macOS or WSL.")


class Answer(NamedTuple):
    outcomes: list[Outcome]  # for the first items of the batch
    seconds: float


class _Died(Exception):
    """The worker ended; the argument is its exit status."""


class Supervisor:
    """One worker, started when needed and again after each death. One thread at a time may call `run`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def run(self, job: Job, task: str, items: list[Item], seconds: float) -> Answer:
        """After a death each item runs alone, so only one that kills a worker twice is given up."""
        if self._process is None:
            self._start()
        started = time.monotonic()
        try:
            outcomes = self._ask(job, task, items, seconds)
        except _Died:
            unmapped = replace(job, mapped=False)  # so that a read error shows as one
            outcomes = [self._alone(unmapped, task, item) for item in items]
        return Answer(outcomes, time.monotonic() - started)

    def _alone(self, job: Job, task: str, item: Item) -> Outcome:
        if self._process is None:
            self._start()
        try:
            return self._ask(job, task, [item], 0.0)[0]
        except _Died as death:
            (status,) = death.args
        if status == -signal.SIGALRM:
            return Outcome(Skip("timed-out", f"a frame was not decoded within {job.limits.seconds} s"))
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Outcome(Skip("crashed", f"the decoder crashed ({how})"))

    def _start(self) -> None:
        for _ in range(3):  # one killed from outside while it starts is no reason to give up
            if self._closed:
                raise DicomprepError("The ingest was stopped.")
            with tempfile.TemporaryFile() as log:
                self._process = subprocess.Popen(
                    COMMAND,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                    start_new_session=True,  # Ctrl-C is for the driver alone
                )
                try:
                    self._exchange(None)
                    return
                except _Died:
                    log.seek(0)
                    last_words = log.read()[-500:].decode(errors="replace").strip()
        raise DicomprepError(f"A worker process can't start: {last_words}")

    def _ask(self, *request: object) -> list[Outcome]:
        answer = self._exchange(request)
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _exchange(self, request: object) -> list[Outcome] | OSError:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            if request:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise _Died(self.reap()) from None

    def stop(self) -> None:
        """Kill the worker, from any thread, and start no other."""
        self._closed = True
        if process := self._process:
            process.kill()

    def reap(self) -> int:
        """End the worker and free its pipes, once no thread is using them. Returns its exit status."""
        process = self._process
        self._process = None
        if process is None:
            return 0
        process.kill()
        with suppress(OSError), process:
            pass
        return process.wait()
