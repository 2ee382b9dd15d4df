"""Text from users and headers: reading it, and keeping it text wherever it is written."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO

from dicomprep.disk import PathLike, replacing
from dicomprep.errors import DicomprepError, SettingError, cause
from dicomprep.redaction import redact

_USUAL = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
#: Almost any bytes can be read as Windows-1252. These stand for the scripts that must not be.
_OTHERS = ("cp932", "gb18030", "cp949", "cp1251")
#: What chardet is shown: a whole text in UTF-16, or else each word with two bytes beyond ASCII close together. A
#: table's many numbers would drown its few words, and a lone byte is a Western accent.
_SAMPLE = re.compile(rb"\A(?:\xff\xfe|\xfe\xff).*|[@-\xff]{0,20}[\x80-\xff][@-~]?[\x80-\xff][@-\xff]*", re.DOTALL)


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file, as `decode_text` gives it."""
    try:
        return decode_text(Path(path).read_bytes(), path, encoding)
    except OSError as error:
        raise DicomprepError(f"Can't read {path}: {cause(error)}.") from error


def decode_text(data: bytes, origin: object, encoding: str | None = None) -> str:
    """Bytes as text whose lines end in a line feed. Without `encoding`, they may be UTF-8, UTF-16 or Windows-1252."""
    encoding = encoding or _encoding_of(data, origin)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise SettingError(f"There is no encoding {encoding!r}. Use one such as cp1251, gbk or shift_jis.") from None
    except UnicodeError as error:
        raise DicomprepError(f"{origin} is not in {encoding}: {cause(error)}. Give its encoding=.") from error
    if "\0" in text:
        raise DicomprepError(
            f"{origin} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or give encoding=."
        )
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def _encoding_of(data: bytes, origin: object) -> str:
    """The usual encoding that chardet finds some bytes to be in. It isn't trusted to tell the others apart."""
    if data.isascii():
        return "utf-8"
    import chardet

    words = b" ".join(_SAMPLE.findall(data))
    found = chardet.detect(words, include_encodings=_USUAL + _OTHERS, compat_names=False, empty_input_encoding="cp1252")
    if found["encoding"] not in _USUAL:
        raise DicomprepError(
            f"Can't tell the encoding of {origin}. Save it as UTF-8; or give encoding=, such as 'cp1252' for Western "
            "Europe, 'cp1251', 'shift_jis' or 'gbk'."
        )
    return str(found["encoding"])


def plain_name(name: object) -> str:
    """A column's name without case, spaces and punctuation: "Patient ID" is "patient_id"."""
    return re.sub(r"[\W_]", "", str(name)).casefold() or str(name).strip()


def printable(text: object) -> str:
    """`text` on one line, with whatever could steer a terminal spelled out as an escape, and no password."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in redact(str(text)))


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 image" or "1,200 images"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    """A size for people to read, such as "12.3 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def spans(rows: list[int], most: int = 50) -> str:
    """Row numbers in short, such as "3, 7-12"."""
    runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0])]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most]]
    return ", ".join(texts + ["..."] * (len(runs) > most))


def tally_lines(title: str, counts: dict[str, int], meanings: dict[str, str]) -> list[str]:
    """A small table of counts with their meanings, after an empty line; nothing if there are none."""
    ordered = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    lines = [f"{number:>9,}  {name:<15} {meanings.get(name, '')}".rstrip() for name, number in ordered if number]
    return ["", f"{title}:", *lines] if lines else []


def commonest(counts: dict[str, int], most: int = 6) -> str:
    """The commonest names with their counts, such as "CT (120), MR (4)"."""
    ordered = Counter(counts).most_common()
    more = f", and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(f"{name} ({number:,})" for name, number in ordered[:most]) + more or "none"


def write_table(path: PathLike, names: Sequence[str], records: Iterable[Iterable[object]]) -> None:
    """Write a CSV file, whole or not at all."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, names, records)


def write_csv(file: IO[str], names: Sequence[str], records: Iterable[Iterable[object]]) -> None:
    """Write CSV in which no text passes for a formula, and no control character reaches a terminal."""
    writer = csv.writer(file)
    writer.writerow(map(_cell, names))
    writer.writerows(map(_cell, record) for record in records)


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    # Spreadsheets in many locales split on semicolons, so a formula can start after one too.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(value))
