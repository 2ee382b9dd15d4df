"""One fork server for all ingests in the tests' own process, since its imports take longer than most tests do.

Each ingest still has the real pool, with worker processes of its own.
"""

import os

from dicomprep.pipeline import forkserver


class LentServer:
    """Stands for the shared server in one pool. Closing it ends that pool's workers, and not the server."""

    shared = None
    started_with = None

    def __init__(self):
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        if LentServer.started_with != (environment, forkserver.COMMAND) or self.shared.has_ended:
            LentServer.dismiss()
            LentServer.started_with = environment, forkserver.COMMAND
            LentServer.shared = forkserver.ForkServer()
        self._server = self.shared
        self._workers = set()
        self._is_closed = False

    def __getattr__(self, name):
        return getattr(self._server, name)

    def fork(self, channel):
        worker = self._server.fork(channel)
        self._workers.add(worker)
        if self._is_closed:
            self.close()
        return worker

    def reap(self, worker):
        try:
            self._workers.remove(worker)
        except KeyError:  # `close` was first
            return 0
        return self._server.reap(worker)

    def close(self):
        self._is_closed = True
        for worker in self._workers - {None}:
            self.reap(worker)

    @classmethod
    def dismiss(cls):
        if cls.shared:
            cls.shared.close()
        cls.started_with = None
