import json

import pytest

import dicomprep as dp
from tests.builders import cached, dicom
from tests.common import noise, write

XYWH = ("x", "y", "width", "height")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Three images of 20 x 40, at half their size with 5 rows of padding above."""
    folder = tmp_path_factory.mktemp("boxes")
    for name in "abc":
        write(folder / f"in/{name}.dcm", dicom(noise(ord(name), (20, 40))))
    return cached(folder / "in", folder / "out", dp.Recipe(20))


def coco(**changes):
    return {
        "images": [
            {"id": 7, "file_name": "png/a.png", "height": 20, "width": 40} | changes,
            {"id": 8, "file_name": "b.png"},
        ],
        "annotations": [
            {"image_id": 7, "category_id": 5, "bbox": [2, 4, 6, 8]},
            {"image_id": 7, "category_id": 3, "bbox": [10, 0, 1, 2]},
        ],
        "categories": [{"id": 5, "name": "nodule"}, {"id": 3, "name": "mass"}],
    }


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        (
            "t.csv",
            "patientId,x,y,width,height,kind\na,2,4,6,8,nodule\nb,,,,,No finding\na,10,0,1,2,mass",
            {"columns": XYWH, "format": "xywh", "key": "patientId", "on": "stem", "label": "kind"},
        ),
        (
            "t.csv",
            "file;kind;x_min;y_min;x_max;y_max\r\na;nodule;2,0;4;8;12\r\na;mass;10;0;11;2\r\nb;;;;;\r\nTotal;2",
            {"columns": ("x_min", "y_min", "x_max", "y_max"), "label": "kind"},
        ),
        ("t.json", json.dumps(coco()), {}),
    ],
)
def test_tables_and_coco(cache, tmp_path, name, text, options):
    boxes = dp.join_boxes(cache, write(tmp_path / name, text.encode("utf-8-sig")), **options)
    assert (boxes.names, boxes.rows.tolist()) == (["mass", "nodule"], [0, 1])
    assert [own.tolist() for own in boxes.take([0, 1])] == [[[1, 7, 4, 11], [5, 5, 5.5, 6]], []]
    assert boxes.classes([0])[0].tolist() == [1, 0]
    with pytest.raises(dp.DicomprepError, match="never annotated"):
        boxes.take([2])


def test_classes_choose(cache):
    assert dp.join_boxes(cache, coco(), classes=["nodule"]).take([0])[0].tolist() == [[1, 7, 4, 11]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a,1,2,3,", "line 2.*lacks some"),
        ("a,1,2,0,4", "line 2.*no area"),
        ("a,50,2,3,4", "line 2.*outside"),
        ("a,1,2,?,4", "line 2.*not a number"),
        ("z,1,2,3,4", "no box matches"),
    ],
)
def test_mistakes_are_named_by_their_line(cache, tmp_path, line, message):
    with pytest.raises(dp.DicomprepError, match=message):
        dp.join_boxes(cache, write(tmp_path / "t.csv", f"file,x,y,width,height\n{line}".encode()), XYWH)


def test_nothing_is_guessed(cache):
    with pytest.raises(dp.DicomprepError, match="another size"):
        dp.join_boxes(cache, coco(width=1024))
    with pytest.raises(dp.DicomprepError, match="Pass format="):
        dp.join_boxes(cache, {"file": ["a"], "a": [1], "b": [1], "c": [2], "d": [2]}, tuple("abcd"))


def test_files_of_one_name_in_two_folders_stay_apart(study):
    images = [{"id": number, "file_name": f"case{number}/1.png"} for number in (1, 2)]
    content = {
        "images": images,
        "annotations": [{"image_id": 2, "category_id": "1", "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 1, "name": " mass "}],
    }
    for settings in ({}, {"on": "path"}, {"pattern": "{folder}/{stem}"}):
        boxes = dp.join_boxes(study, content, **settings)
        assert (boxes.names, boxes.rows.tolist()) == (["mass"], [1, 5])
        assert [corners.tolist() for corners in boxes.take([1, 5])] == [[], [[1, 2, 4, 6]]]
    content["images"] = [{"id": number, "file_name": f"batch{number}/xray.png"} for number in (1, 2)]
    with pytest.raises(dp.DicomprepError, match="one stem. Pass on='path'"):
        dp.join_boxes(study, content)


@pytest.mark.parametrize(("x", "side", "message"), [("x_center", 5, "centre"), ("x", 0.25, "between 0 and 1")])
def test_yolo_boxes_are_not_taken_for_corners_in_pixels(cache, x, side, message):
    columns = (x, *XYWH[1:])
    with pytest.raises(dp.DicomprepError, match=message):
        dp.join_boxes(cache, {"file": ["a"]} | {name: [side] for name in columns}, columns)


@pytest.mark.parametrize(
    "box",
    [
        {"ymin": 4, "xmin": 2, "ymax": 12, "xmax": 8},
        {"x_min": 2, "x_max": 8, "y_min": 4, "y_max": 12},
        {"top": 4, "left": 2, "height": 8, "width": 6},
        {"x2": 8, "y2": 12, "x1": 2, "y1": 4},
        {"y1": 4, "x1": 2, "y2": 12, "x2": 8},
    ],
)
def test_columns_go_by_their_names(cache, box):
    table = {"file": ["a"]} | {name: [value] for name, value in box.items()}
    assert dp.join_boxes(cache, table, list(box)).take([0])[0].tolist() == [[1, 7, 4, 11]]


@pytest.mark.parametrize(
    "names",
    [
        "ytl xtl ybr xbr",
        "minr minc maxr maxc",
        "start_row start_col end_row end_col",
        "top_left_y top_left_x bottom_right_y bottom_right_x",
        "roi_y0 roi_x0 roi_y1 roi_x1",
    ],
)
def test_more_names_with_y_first(cache, names):
    table = {"file": ["a"]} | dict(zip(names.split(), [[4], [2], [12], [8]], strict=True))
    assert dp.join_boxes(cache, table, names.split(), format="xyxy").take([0])[0].tolist() == [[1, 7, 4, 11]]


def test_fractions_and_misspelt_classes_are_refused(cache):
    with pytest.raises(dp.DicomprepError, match="between 0 and 1"):
        dp.join_boxes(cache, {"file": ["a"], "x": [0.5], "y": [0.5], "width": [0.5001], "height": [0.2]}, XYWH)
    with pytest.raises(dp.DicomprepError, match="nothing for the classes.*'nodule'"):
        dp.join_boxes(cache, coco(), classes=["mass", "nodul"])


def test_coco_with_full_width_names_and_a_crowd(cache):
    data = coco()
    data["categories"][0]["name"] = "nodule\uff08solid\uff09"
    data["annotations"][0]["iscrowd"] = "0"
    data["annotations"][1] |= {"iscrowd": 1, "image_id": 8}
    with pytest.warns(UserWarning, match="1 annotation marked iscrowd"):
        boxes = dp.join_boxes(cache, data)
    assert (boxes.names, boxes.rows.tolist(), boxes.classes([0])[0].tolist()) == (["mass", "nodule(solid)"], [0], [1])


@pytest.mark.parametrize(("category", "rows"), [(5, [0, 1]), (3, [1])])
def test_a_crowd_makes_no_negative_of_its_class(cache, category, rows):
    data = coco()
    data["annotations"][1] |= {"iscrowd": 1, "category_id": category}
    with pytest.warns(UserWarning, match="marked iscrowd"):
        assert dp.join_boxes(cache, data).rows.tolist() == rows
