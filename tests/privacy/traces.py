"""An archive with a mark in every place that can name a patient, and ways to look for what is left of it."""

import numpy as np
import pyarrow.parquet as pq
from pydicom import datadict, uid

from tests.builders import ct_slice, dicom, pack
from tests.common import WITH_TESTS, noise, python, write

MARK = "ZQXJ"
DIGITS = "918273645"
PATIENT = f"{MARK}-0042"
SHAPE = (16, 16)
#: Attributes without which a file is no image.
_STRUCTURAL = {"PhotometricInterpretation", "SpecificCharacterSet", "SOPClassUID"}


def marked_header(number):
    """Every attribute of the dictionary that holds text, a UID or a date, with a mark in it."""
    values = dict.fromkeys(("AE", "CS", "LO", "LT", "PN", "SH", "ST", "UC", "UR", "UT"), MARK)
    values |= {"UI": f"1.2.{DIGITS}.{number}", "DA": "19870605", "DT": "19870605040302", "TM": "040302"}
    header = {
        keyword: values[vr]
        for tag, (vr, _, _, _, keyword) in datadict.DicomDictionary.items()
        if 0x0008 <= tag >> 16 < 0x5000 and vr in values and keyword and keyword not in _STRUCTURAL
    }
    series = dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"), f"1.2.{DIGITS}.0")
    return header | series | {"PatientID": PATIENT, "SOPClassUID": uid.CTImageStorage}


def pixels(seed):
    """Noise that the recipe `AS_STORED` leaves as it is, so that a plane can be sought by these very bytes."""
    plane = noise(seed, SHAPE, 256, np.uint8)
    plane[0, :2] = 0, 255
    return plane


def marked_slice(number, seed=None, **elements):
    return ct_slice(pixels(100 + number if seed is None else seed), number, **marked_header(number) | elements)


def other(number, **elements):
    usual = {"PatientID": f"other-{number}", "Modality": "CR", "SOPClassUID": uid.ComputedRadiographyImageStorage}
    return dicom(pixels(number), **usual | {"StudyInstanceUID": f"1.9.{number}"} | elements)


def write_archive(folder):
    """Six other patients, and a marked one with every kind of record. Ingest it with `ViewPosition!=LL`."""
    for number in range(6):
        write(folder / ("a" if number < 3 else "z") / f"{number}.dcm", other(number))
    write(folder / "a/notes.txt", b"Of the others.")
    write(folder / "a/lateral.dcm", other(6, ViewPosition="LL"))
    own = folder / f"m-{MARK}"
    for number in range(3):
        write(own / f"{number}.dcm", marked_slice(number))
    write(own / "letter.txt", b"Dear colleague")
    write(folder / f"{MARK}-filtered.dcm", marked_slice(3, ViewPosition="LL"))
    write(folder / f"{MARK}-cut.dcm", marked_slice(4)[:-50])
    write(folder / f"{MARK}-empty.dcm", b"")
    write(folder / f"{MARK}.zip", pack("zip", {"5.dcm": marked_slice(5), "readme": b"Hello"}))
    write(folder / f"z/{MARK}-copy.dcm", marked_slice(0))
    return folder


def all_bytes(folder):
    """The names and the content of all files in a folder, and every value of its tables as text."""
    found = []
    for path in folder.rglob("*"):
        found.append(str(path.relative_to(folder)).encode())
        if path.is_file():
            found.append(path.read_bytes())
        if path.suffix == ".parquet" and not path.name.startswith(".tmp"):
            found.append(str(pq.read_table(path).to_pydict()).encode())
    return b"\n".join(found)


def traces(folder, seeds=()):
    """The marks that are in a folder, and which of some planes."""
    data = all_bytes(folder)
    texts = (MARK, MARK.lower(), DIGITS, "19870605", "date(1987, 6, 5)")
    return [text for text in texts if text.encode() in data] + [s for s in seeds if pixels(s).tobytes() in data]


#: Runs a statement again and again, each time in a new folder, and kills it one step on the disk later.
_KILLER = """
import itertools, os, shutil, signal, sys
import dicomprep as dp
dp.erase, dp.copy_cache
original, place, statement = sys.argv[1:]
for most in itertools.count():
    folder = f"{place}/{most:03d}"
    shutil.copytree(original, f"{folder}/cache")
    if child := os.fork():
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            break
        continue
    steps = itertools.count()
    def step(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.link", "os.mkdir")) and next(steps) == most:
            os.kill(os.getpid(), signal.SIGKILL)
    os.chdir(folder)
    sys.addaudithook(step)
    exec(statement)
    os._exit(0)
"""


def killed_at_each_step(cache, place, statement):
    """Folders with a copy of a cache, in each of which a statement was killed at another step, but for the last."""
    result = python("-c", _KILLER, cache.path, place, statement, env={"PYTHONPATH": WITH_TESTS})
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    return sorted(place.iterdir())
