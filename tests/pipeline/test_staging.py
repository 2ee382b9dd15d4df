"""Staging files are used again, and that must not show."""

from contextlib import closing

import numpy as np

import dicomprep as dp
from dicomprep.cache.writer import writing
from dicomprep.pipeline.staging import StagingReader, StagingWriter
from dicomprep.pipeline.tasks import Job, Result

RECIPE = dp.Recipe(16)


def stage(writer, values):
    with closing(StagingWriter(Job(RECIPE).with_scratch(writer.staging))) as file:
        for value in values:
            file.store(np.full((16, 16), value, np.uint8))
        return Result(staged=file.finish())


def test_a_file_is_written_over_only_once_the_driver_has_left_it(tmp_path):
    with writing(tmp_path, RECIPE) as writer:
        staging = StagingReader(writer, adopt=False)
        first = stage(writer, [1, 2, 3])
        staging.hold([first, first])
        staging.let_go([first])
        second = stage(writer, [4, 5])
        assert staging.read(first.staged, 1) == bytes([2]) * 256
        staging.let_go([first])
        third = stage(writer, [6])
        assert len(list(writer.staging.iterdir())) == 2
        assert staging.read(second.staged, 0) == bytes([4]) * 256
        assert staging.read(third.staged, 0) == bytes([6]) * 256


def test_few_files_are_kept_after_a_backlog(tmp_path):
    with writing(tmp_path, RECIPE) as writer:
        with StagingReader(writer, adopt=False).holding(stage(writer, [value]) for value in range(20)):
            assert len(list(writer.staging.iterdir())) == 20
        assert len(list(writer.staging.iterdir())) == 4
