"""Made-up tables in the shapes of well-known public ones, each as spreadsheets save it too."""

import csv
import gzip
import io
import re
import unicodedata

import numpy as np
import pytest

import dicomprep as dp
from benchmarks.synthetic import write_cache
from tests.builders import dicom
from tests.common import noise, write

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Implicitly cleaning up:ResourceWarning", "ignore:Not everything matched"
)
PATHS = ["p1/s501/ID_a.dcm", "p1/s501/ID_b.dcm", "p2/s502/ID_c.dcm"]
GAP = np.nan


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    cache = write_cache(
        tmp_path_factory.mktemp("shapes"), 2, np.zeros((3, 2, 2), "u1"), lambda row: {"path": PATHS[row]}
    )
    cache._snapshot.manifest.sources.append("/archive")
    return cache


def resaved(text, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(csv.reader(text.splitlines()))
    return file.getvalue()


VARIANTS = {
    "plain": lambda text: text.encode(),
    "Excel": lambda text: resaved(text).encode("utf-8-sig"),
    "German Excel": lambda text: (
        resaved(re.sub(r"(,-?\d)\.0", r"\1@0", text), delimiter=";").replace("@", ",").encode("cp1252")
    ),
    "Unicode text": lambda text: resaved(text, delimiter="\t").encode("utf-16"),
    "all quoted": lambda text: resaved(text, quoting=csv.QUOTE_ALL).encode(),
    "title and footer": lambda text: f"Exported labels\n\n{text}\n\nTotal,12\n".encode(),
}
VINDR = """image_id,class_name,rad_id
ID_a,Mass,R1
ID_a,Mass,R1
ID_a,Ödem,R1
ID_a,Mass,R2
ID_a,No finding,R3
ID_b,Ödem,R1
ID_b,No finding,R2"""
BY_RATERS = {"target": "class_name", "on": "stem", "key": "image_id", "rater": "rad_id", "names": ["Mass", "Ödem"]}
CHEXPERT = """Path,Edema,Fracture
CheXpert-v1.0/train/p1/s501/ID_a.dcm,1.0,-1.0
CheXpert-v1.0/train/p2/s502/ID_c.dcm,,0.0"""
UNDER_PREFIX = {"target": ["Edema", "Fracture"], "prefix": "CheXpert-v1.0/train"}
SHAPES = {
    "NIH": (
        "Image Index,Finding Labels\nID_a.png,Mass|Nodule\nID_b.png,No Finding\nID_c.png,Nodule",
        {"target": "Finding Labels", "on": "stem", "key": "Image Index", "kind": "multilabel"},
        ["Mass", "No Finding", "Nodule"],
        {0: [1, 0, 1], 1: [0, 1, 0], 2: [0, 0, 1]},
    ),
    "CheXpert, ones": (
        CHEXPERT,
        UNDER_PREFIX | {"uncertain": "positive", "blank": 0},
        ["Edema", "Fracture"],
        {0: [1, 1], 2: [0, 0]},
    ),
    "CheXpert, gaps": (
        CHEXPERT,
        UNDER_PREFIX | {"uncertain": "ignore"},
        ["Edema", "Fracture"],
        {0: [1, GAP], 2: [GAP, 0]},
    ),
    "CheXpert, soft": (
        CHEXPERT,
        UNDER_PREFIX | {"uncertain": 0.75, "blank": 0},
        ["Edema", "Fracture"],
        {0: [1, 0.75], 2: [0, 0]},
    ),
    "MIMIC": (
        "study_id,Edema,Fracture\n501,1.0,-1.0\n502,0.0,1.0",
        {"target": ["Edema", "Fracture"], "on": "folder", "key": "study_id", "uncertain": "negative"},
        ["Edema", "Fracture"],
        {0: [1, 0], 1: [1, 0], 2: [0, 1]},
    ),
    "RSNA": (
        "ID,Label\nID_a_subdural,1\nID_a_any,1\nID_b_subdural,0\nID_b_any,1\nID_b_any,1\nID_c_any,0",
        {"target": "Label", "on": "stem", "key": "ID", "key_separator": "_"},
        ["any", "subdural"],
        {0: [1, 1], 1: [1, 0], 2: [0, GAP]},
    ),
    "long, by a column": (
        "file,what,seen\nID_a,x,yes\nID_a,y,no",
        {"target": "seen", "finding": "what"},
        ["x", "y"],
        {0: [1, 0]},
    ),
    "VinDr, any": (VINDR, BY_RATERS | {"merge": "any"}, ["Mass", "Ödem"], {0: [1, 1], 1: [0, 1]}),
    "VinDr, majority": (VINDR, BY_RATERS | {"merge": "majority"}, ["Mass", "Ödem"], {0: [1, 0], 1: [0, 0]}),
    "VinDr, mean": (VINDR, BY_RATERS | {"merge": "mean"}, ["Mass", "Ödem"], {0: [2 / 3, 1 / 3], 1: [0, 0.5]}),
    "raters in columns of 0 and 1": (
        "file,x,y\nID_a,1,0\nID_a,1,1\nID_a,0,0",
        {"target": ["x", "y"], "merge": "majority"},
        ["x", "y"],
        {0: [1, 0]},
    ),
    "a majority of classes": (
        "file,grade\nID_a,low\nID_a,high\nID_a,low\nID_b,low\nID_b,high",
        {"target": "grade", "kind": "classes", "merge": "majority"},
        ["high", "low"],
        {0: 1},
    ),
    "ISIC": (
        "image,MEL,NV\nID_a,0.0,1.0\nID_c,1.0,0.0",
        {"target": ["MEL", "NV"], "on": "stem", "key": "image", "kind": "classes"},
        ["MEL", "NV"],
        {0: 1, 2: 0},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_in_one_call(cache, tmp_path, shape):
    text, options, names, expected = SHAPES[shape]
    files = [write(tmp_path / f"{name}.csv", save(text)) for name, save in VARIANTS.items()]
    for path in [*files, write(tmp_path / "packed.csv.gz", gzip.compress(text.encode()))]:
        labels = dp.join_labels(cache, path, **options)
        assert (labels.names, labels.rows.tolist(), labels.unmatched_keys) == (names, list(expected), []), path.name
        assert labels.kind == ("multilabel" if np.ndim(expected[0]) else "classes")
        np.testing.assert_allclose(labels.values, list(expected.values()), rtol=1e-6)


def join(cache, tmp_path, text, target="finding", **options):
    data = text if isinstance(text, bytes) else text.encode()
    return dp.join_labels(cache, write(tmp_path / "t.csv", data), target, **options)


@pytest.mark.parametrize("placeholder", ["-", "?", "#VALUE!", "#DIV/0!", "–", "??"])
def test_a_placeholder_is_no_class_and_its_line_is_named(cache, tmp_path, placeholder):
    with pytest.warns(UserWarning, match="line 3: finding .* counts as no label"):
        labels = join(cache, tmp_path, f"file,finding\nID_a,1\nID_b,{placeholder}\nID_c,0")
    assert (labels.names, labels.rows.tolist()) == (["0", "1"], [0, 2])


def test_a_minus_is_a_class_beside_a_plus(cache, tmp_path):
    assert join(cache, tmp_path, "file,finding\nID_a,+\nID_b,-").names == ["+", "-"]


@pytest.mark.parametrize(("footer", "message"), [("Yhteensä,12", "1 key without a row"), (",12", "line 4 has no file")])
def test_an_unknown_footer_is_named(cache, tmp_path, footer, message):
    with pytest.warns(UserWarning, match=message):
        join(cache, tmp_path, f"file,finding\nID_a,1\nID_b,0\n{footer}")


@pytest.mark.parametrize("later", ["ID_b,0\nID_c,1\n", 'ID_b,0\nID_c,1,"fine"', 'ID_b,0\nID_c,1,size 5"'])
def test_an_unclosed_quote_is_named(cache, tmp_path, later):
    with pytest.raises(dp.DicomprepError, match="line 2: a quote isn't closed"):
        join(cache, tmp_path, f'file,finding,note,more\nID_a,1,"see the report\n{later}')


def test_a_note_of_two_lines_is_fine(cache, tmp_path):
    assert join(cache, tmp_path, 'file,finding,note\nID_a,1,"two,\nlines"\nID_b,0').values.tolist() == [1, 0]


@pytest.mark.parametrize("lines", [0, 2000])
@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        *(("shift_jis", word) for word in ("肺炎", "正常", "あり", "アリ", "骨折")),
        ("cp1251", "диагноз"),
        ("cp1251", "да"),
        ("gbk", "诊断"),
        ("euc_kr", "폐렴"),
    ],
)
def test_another_encoding_is_asked_for_and_works(cache, tmp_path, encoding, word, lines):
    data = ("file,y\n" + "ID_b,x\n" * (1 + lines) + f"ID_a,{word}").encode(encoding)
    with pytest.raises(dp.DicomprepError, match="encoding="):
        join(cache, tmp_path, data, "y")
    assert join(cache, tmp_path, data, "y", encoding=encoding).names == ["x", word]


@pytest.mark.parametrize("word", ["Größe", "été", "nódulo", "consolidação", "œdème", "5 µm", "a – b", "päivä"])
def test_western_words_need_no_encoding(cache, tmp_path, word):
    names = join(cache, tmp_path, f"file,y\nID_a,{word}".encode("cp1252"), "y").names
    assert names == [unicodedata.normalize("NFKC", word)]


def test_a_finding_that_the_table_never_names_is_absent_only_if_the_user_says_so(cache, tmp_path):
    listed = {"text": "file,finding\nID_a,Effusion\nID_b,Mass", "kind": "multilabel"}
    long = {"text": "file,what,seen\nID_a,Mass,0\nID_b,Mass,1", "target": "seen", "finding": "what"}
    for table, expected in [(listed, 0), (long, GAP)]:
        with pytest.raises(dp.DicomprepError, match="never names 'Pleural effusion'.*absent='empty'"):
            join(cache, tmp_path, **table, names=["Pleural effusion", "Mass"])
        labels = join(cache, tmp_path, **table, names=["Pleural effusion", "Mass"], absent="empty")
        np.testing.assert_array_equal(labels.values, [[expected, 0], [expected, 1]])
    with pytest.raises(dp.DicomprepError, match="never names 'mass', but 'Mass'"):
        join(cache, tmp_path, **listed, names=["mass"], absent="empty")


def test_what_needs_a_policy_says_so(cache, tmp_path):
    with pytest.raises(dp.DicomprepError, match="line 2.*uncertain="):
        join(cache, tmp_path, CHEXPERT, **UNDER_PREFIX, kind="multilabel")
    with pytest.raises(dp.DicomprepError, match="-1 among 0 and 1.*uncertain="):
        join(cache, tmp_path, CHEXPERT, **UNDER_PREFIX)
    with pytest.raises(dp.DicomprepError, match="-1 among 0 and 1.*uncertain="):
        join(cache, tmp_path, "file,finding\nID_a,-1\nID_b,0\nID_c,1")
    with pytest.raises(dp.DicomprepError, match="conflicting labels for 'ID_a'.*merge="):
        join(cache, tmp_path, VINDR, **BY_RATERS, kind="multilabel")
    mixes = "file,finding\nID_a,A|B\nID_b,B|A"
    with pytest.raises(dp.DicomprepError, match="kind='multilabel'"):
        join(cache, tmp_path, mixes)
    assert join(cache, tmp_path, mixes, kind="classes").names == ["A|B"]
    with pytest.raises(dp.DicomprepError, match="never names 'Nodul'. Did you mean 'Nodule'"):
        join(cache, tmp_path, "file,finding\nID_a,Nodule\nID_b,Mass", kind="multilabel", names=["Mass", "Nodul"])


def test_a_run_says_that_colour_became_luma(tmp_path):
    colour = dicom(noise(0, (8, 8, 3), 256, np.uint8), SamplesPerPixel=3, PhotometricInterpretation="RGB")
    assert "reduced to luma in 1 image" in str(dp.ingest(write(tmp_path / "a", colour), tmp_path / "out", workers=1))
