"""The annotation files that the preview command is given, joined to its cache."""

from dataclasses import dataclass
from pathlib import Path

from dicomprep.errors import SettingError
from dicomprep.labels.boxes.join import join_boxes
from dicomprep.labels.join import join_labels
from dicomprep.labels.masks.join import join_masks
from dicomprep.labels.masks.store import Masks
from dicomprep.labels.selection import Annotation

Named = dict[str, Annotation]


@dataclass(frozen=True)
class Joiner:
    """The options that all tables share. Each method gives its annotation by name, or nothing without a file."""

    cache: str
    on: str | None
    key: str | None
    encoding: str | None

    def labels(self, path: Path | None, targets: list[str] | None) -> Named:
        if path is None and not targets:
            return {}
        if path is None or not targets:
            raise SettingError("--labels and --target go together: a table, and its column of labels.")
        labels = join_labels(self.cache, path, targets, on=self.on, key=self.key, encoding=self.encoding)
        return {targets[0] if len(targets) == 1 else "labels": labels}

    def masks(self, path: Path | None, format: str | None) -> Named:
        if path is None:
            return {}
        if path.suffix.lower() == ".npz":
            return {"masks": Masks.load(path)}
        return {"masks": join_masks(self.cache, path, format=format, on=self.on, key=self.key, encoding=self.encoding)}

    def boxes(self, path: Path | None, columns: str | None, format: str | None, label: str | None) -> Named:
        if path is None:
            return {}
        if columns is None and path.suffix.lower() != ".json":
            raise SettingError("A table of boxes needs --box-columns, such as x,y,width,height.")
        names = None if columns is None else columns.split(",")
        boxes = join_boxes(
            self.cache, path, names, format=format, label=label, on=self.on, key=self.key, encoding=self.encoding
        )
        return {"boxes": boxes}
