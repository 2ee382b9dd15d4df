import errno
import fcntl
import os
import stat
import subprocess
import sys

from dicomprep.disk import replacing

WRITER = """
import sys
from dicomprep.disk import replacing
with replacing(sys.argv[1]) as temporary:
    temporary.write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


def start_writing(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_spared(tmp_path):
    path = tmp_path / "replay[1].npz"
    with start_writing(path) as live:
        with start_writing(path) as killed:
            killed.kill()
        assert len(list(tmp_path.glob("*.npz"))) == 2
        with replacing(path) as temporary:
            temporary.write_text("ours")
        assert len(list(tmp_path.glob("*.npz"))) == 2 and path.read_text() == "ours"
    assert (live.returncode, os.listdir(tmp_path), path.read_text()) == (0, [path.name], "theirs")


def test_the_file_that_is_written_has_no_lock_and_a_folder_need_not_sync(tmp_path, monkeypatch):
    """Both as on an SMB share, where locks are mandatory."""
    fsync = os.fsync

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    with replacing(tmp_path / "a") as temporary, temporary.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.write("whole")
    assert (os.listdir(tmp_path), (tmp_path / "a").read_text()) == (["a"], "whole")
