"""A COCO file as a table of boxes."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dicomprep.disk import PathLike
from dicomprep.errors import DicomprepError, cause
from dicomprep.labels.keys import spell
from dicomprep.labels.tables import Table
from dicomprep.text import count, read_text

KEY = "file_name"
LABEL = "category"
BOX = ("x", "y", "width", "height")
SIZE = ("image_height", "image_width")


def read_coco(source: PathLike | Mapping[str, Any], encoding: str | None) -> tuple[Table, list[str]]:
    """A record for each annotation and an empty one for each image, numbered as in their lists; and the categories."""
    origin = "The COCO data" if isinstance(source, Mapping) else str(source)
    try:
        content = source if isinstance(source, Mapping) else json.loads(read_text(Path(source).expanduser(), encoding))
        categories = {int(entry["id"]): spell("name", entry["name"]) for entry in content.get("categories", ())}
        images = {
            image["id"]: [str(image[KEY]), str(image.get("height") or ""), str(image.get("width") or "")]
            for image in content["images"]
        }
        crowds = [_subject(own) for own in content["annotations"] if _is_crowd(own)]
        boxed = {_subject(own) for own in content["annotations"] if not _is_crowd(own)}
        unknown = {image for image, _ in set(crowds) - boxed}  # it would pass for a negative of the crowd's class
        records = [(number, images[id_]) for number, id_ in enumerate(images, 1) if id_ not in unknown]
        for number, annotation in enumerate(content["annotations"], 1):
            if _is_crowd(annotation) or annotation["image_id"] in unknown:
                continue
            category = int(annotation["category_id"]) if "category_id" in annotation else None
            x, y, width, height = map(str, annotation["bbox"])
            label = "box" if category is None else categories.get(category, str(category))
            records.append((number, [*images[annotation["image_id"]], label, x, y, width, height]))
    except KeyError as error:
        raise DicomprepError(f"{origin} is not whole COCO data: it lacks the entry or the image {error}.") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise DicomprepError(f"{origin} is not COCO JSON: {cause(error)}.") from error
    if crowds:
        warnings.warn(
            f"{origin} has {count(len(crowds), 'annotation')} marked iscrowd, which are left out.", stacklevel=3
        )
    return Table(origin, [KEY, *SIZE, LABEL, *BOX], records, "entry"), [categories[id_] for id_ in sorted(categories)]


def _is_crowd(annotation: Mapping[str, Any]) -> bool:
    """Whether it is a region of many objects, and so the box of none."""
    return bool(int(annotation.get("iscrowd") or 0))


def _subject(annotation: Mapping[str, Any]) -> tuple[object, str]:
    return annotation["image_id"], str(annotation.get("category_id"))
