import csv
import io
import random

import pytest

from dicomprep.text import printable, read_text, write_csv


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_short_text_comes_back(tmp_path, encoding):
    rng = random.Random(0)
    words = ["a", "path", "007", "é", "Müller", "ß", "–", "£5", "°", "x.dcm", "1.2.840", "Ødem", "__--__", "’"]
    for _ in range(300):
        text = "".join(rng.choice(words) + rng.choice(",;\n ") for _ in range(rng.randint(1, 12)))
        (tmp_path / "t").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "t") == text


def test_nothing_can_steer_a_terminal():
    assert printable("a\x1b[2J\r\n\x9b\u202eé") == "a\\x1b[2J\\r\\n\\x9b\\u202eé"


def test_no_text_passes_for_a_formula():
    file = io.StringIO()
    write_csv(file, ["=a"], [["=1+1", "+1", "-x", "@f", " =2", "a;=3", "\t=4", "plain", -1.5, None]])
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [
        ["'=a"],
        ["'=1+1", "'+1", "'-x", "'@f", "' =2", "a;'=3", "\\t=4", "plain", "-1.5", ""],
    ]
