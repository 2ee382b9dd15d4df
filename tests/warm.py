"""One real worker process for all ingests with `workers=1`, since starting one takes longer than most tests do."""

import os
from concurrent.futures import Future

import dicomprep as dp
from dicomprep.pipeline.workers import forkserver, supervisor
from dicomprep.pipeline.workers.jobs import Job
from dicomprep.pipeline.workers.pools import LocalPool


class WarmPool(LocalPool):
    """Runs each batch at once on the shared worker, which is replaced when a test has changed how workers start."""

    workers = 1
    shared = supervisor.Crew()
    started_with = None

    def __init__(self):
        supervisor.check_platform()
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        if WarmPool.started_with != (environment, forkserver.COMMAND):
            WarmPool.started_with = environment, forkserver.COMMAND
            self.dismiss()
        self.shared.run(Job(dp.Recipe()), "survey", [], 0)  # another job makes it let go of the last one's files

    def submit(self, job, task, items, seconds):
        future = Future()
        try:
            future.set_result(self.shared.run(job, task, items, seconds))
        except BaseException:
            self.dismiss()
            raise
        return future

    @classmethod
    def dismiss(cls):
        cls.shared.stop()
        cls.shared.hang_up()
        cls.shared = supervisor.Crew()

    def warm_up(self):
        self.shared.server()

    def close(self):
        pass


def pool(workers=None):
    return WarmPool() if workers == 1 else LocalPool(workers)
