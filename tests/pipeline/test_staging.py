"""Staging files are used again, and that must not show."""

from contextlib import closing

import numpy as np

import dicomprep as dp
from dicomprep.cache.writer import writing
from dicomprep.pipeline.staging import StagingReader, StagingWriter
from dicomprep.pipeline.tasks import Job

RECIPE = dp.Recipe(16)


def stage(writer, values):
    with closing(StagingWriter(Job(RECIPE).with_scratch(writer.staging))) as file:
        for value in values:
            file.store(np.full((16, 16), value, np.uint8))
        return file.finish()


def test_a_file_is_written_over_only_once_the_driver_has_left_it(tmp_path):
    with writing(tmp_path, RECIPE) as writer:
        staged = StagingReader(writer, adopt=False)
        first = stage(writer, [1, 2, 3])
        staged.move_to(first)
        assert staged.read(first, 0) == bytes([1]) * 256
        second = stage(writer, [4, 5])
        assert staged.read(first, 1) == bytes([2]) * 256
        staged.move_to(second)
        third = stage(writer, [6])
        assert len(list(writer.staging.iterdir())) == 2
        assert staged.read(second, 0) == bytes([4]) * 256
        staged.move_to(third)
        assert staged.read(third, 0) == bytes([6]) * 256
        staged.move_to(None)


def test_few_files_are_kept_after_a_backlog(tmp_path):
    with writing(tmp_path, RECIPE) as writer:
        staged = StagingReader(writer, adopt=False)
        for part in [stage(writer, [value]) for value in range(20)]:
            staged.move_to(part)
            staged.read(part, 0)
        staged.move_to(None)
        assert len(list(writer.staging.iterdir())) == 4
