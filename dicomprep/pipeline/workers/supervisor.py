"""Running batches in worker processes, so that a decoder which crashes or hangs costs only its file."""

import pickle
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dicomprep.errors import DicomprepError, Skip
from dicomprep.pipeline.workers import forkserver
from dicomprep.pipeline.workers.forkserver import ForkServer
from dicomprep.pipeline.workers.jobs import Job, Outcome
from dicomprep.sources.items import Item


def check_platform() -> None:
    if not forkserver.IS_SUPPORTED:
        raise DicomprepError("Ingest needs POSIX signals to guard its workers: use Linux, macOS or WSL.")


class Answer(NamedTuple):
    outcomes: list[Outcome]  # for the first items of the batch
    seconds: float


class _Died(Exception):
    """The worker ended; the argument is its exit status."""


class _Worker:
    """The driver's end of a worker process, which is ready once this is made."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        ours, theirs = forkserver.socket_pair()
        with ours, theirs:
            self._id = server.fork(theirs)
            self._channel = ours.makefile("rwb")
        self.exchange(None)

    def exchange(self, request: object) -> list[Outcome] | OSError:
        try:
            if request:
                pickle.dump(request, self._channel)
                self._channel.flush()
            return pickle.load(self._channel)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.hang_up()
            raise _Died(self._server.reap(self._id) if self._id else 0) from None

    def hang_up(self) -> None:
        with suppress(OSError):
            self._channel.close()


class Supervisor:
    """One worker, started when needed and again after each death. One thread at a time may use it."""

    def __init__(self, server: Callable[[], ForkServer]) -> None:
        self._server = server
        self._worker: _Worker | None = None

    def run(self, job: Job, task: str, items: list[Item], seconds: float) -> Answer:
        """After a death each item runs alone, so only one that kills a worker twice is given up."""
        self._worker = self._worker or self._start()  # before the clock, whose reading sizes the next batches
        started = time.monotonic()
        try:
            outcomes = self._ask(job, task, items, seconds)
        except _Died:
            unmapped = replace(job, mapped=False)  # so that a read error shows as one
            outcomes = [self._alone(unmapped, task, item) for item in items]
        return Answer(outcomes, time.monotonic() - started)

    def _alone(self, job: Job, task: str, item: Item) -> Outcome:
        try:
            return self._ask(job, task, [item], 0.0)[0]
        except _Died as death:
            (status,) = death.args
        if status == -signal.SIGALRM:
            return Outcome(Skip("timed-out", f"a frame was not decoded within {job.limits.seconds} s"))
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Outcome(Skip("crashed", f"the decoder crashed ({how})"))

    def _start(self) -> _Worker:
        for _ in range(3):  # one killed from outside while it starts is no reason to give up
            server = self._server()
            with suppress(_Died):
                return _Worker(server)
        raise DicomprepError(f"A worker process can't start: {server.last_words()}")

    def _ask(self, *request: object) -> list[Outcome]:
        self._worker = self._worker or self._start()
        try:
            answer = self._worker.exchange(request)
        except _Died:
            self._worker = None
            raise
        if isinstance(answer, OSError):
            raise answer
        return answer

    def hang_up(self) -> None:
        if self._worker:
            self._worker.hang_up()


class Crew:
    """A supervisor for each thread that asks, and the fork server that they share."""

    def __init__(self) -> None:
        self._supervisors: dict[int, Supervisor] = {}
        self._servers: list[ForkServer] = []  # all but the last have ended
        self._lock = threading.Lock()
        self._stopped = False

    def run(self, job: Job, task: str, items: list[Item], seconds: float) -> Answer:
        supervisor = self._supervisors.setdefault(threading.get_ident(), Supervisor(self.server))
        return supervisor.run(job, task, items, seconds)

    def server(self) -> ForkServer:
        """The fork server, which is started if none is running."""
        with self._lock:
            if self._stopped:
                raise DicomprepError("The ingest was stopped.")
            if not self._servers or self._servers[-1].has_ended:
                self._servers.append(forkserver.start())
            return self._servers[-1]

    def stop(self) -> None:
        """End the workers, from any thread, and start no others."""
        with self._lock:
            self._stopped = True
        for server in self._servers:
            server.close()

    def hang_up(self) -> None:
        """Free the workers' sockets, once no thread is using them."""
        while self._supervisors:
            self._supervisors.popitem()[1].hang_up()
