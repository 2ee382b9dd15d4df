import os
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
