"""The cases on which a segmenter is judged: stacks, with their predicted and their true masks."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from dicomprep.arrays import Booleans, Floats, Int64s, Rows
from dicomprep.cache.reader import Cache
from dicomprep.errors import SettingError
from dicomprep.glossary import Record
from dicomprep.labels.masks.storage import LabelMap, Masks
from dicomprep.quality import overlap
from dicomprep.quality.figures import Figures, MeanFigures
from dicomprep.text import count

#: The rows of a stack, and what gives the (rows, H, W) masks that are predicted for one class.
_Prediction = tuple[Rows, Callable[[int], Booleans]]

_WORST = 12  # stacks whose masks are kept for the page


class WorstSlice(NamedTuple):
    """The slice of a stack on which one class of a prediction is most wrong."""

    dice: float  #: of the stack
    row: int
    name: str
    predicted: Booleans
    truth: Booleans


@dataclass
class SegmentedCases:
    """What a segmenter is judged on. A case is a stack."""

    names: Sequence[str]
    members: list[Rows] = field(default_factory=list)
    values: list[Floats] = field(default_factory=list)  #: of each case, (names, metrics)
    present: list[Booleans] = field(default_factory=list)  #: of each case, which names are truly there
    worst: list[WorstSlice] = field(default_factory=list)
    noun = "stack"

    def add(self, cache: Cache, rows: Rows, masks: Iterable[tuple[Booleans, Booleans]]) -> None:
        """Judge some rows of one stack, given the predicted and the true masks of each name."""
        depths = _depths(cache, rows)
        values = []
        present = []
        for name, (predicted, truth) in zip(self.names, masks, strict=True):
            values.append(overlap.compare_masks(predicted, truth, depths, cache.plane_spacing(rows[0])))
            present.append(truth.any())
            if (dice := values[-1][0]) < 1:
                place = np.count_nonzero(predicted != truth, axis=(1, 2)).argmax()
                worst = WorstSlice(dice, int(rows[place]), name, predicted[place].copy(), truth[place].copy())
                self.worst = heapq.nsmallest(_WORST, [*self.worst, worst], key=lambda one: one.dice)
        self.members.append(rows)
        self.values.append(np.array(values))
        self.present.append(np.array(present))

    def figures(self, column: int, cases: Int64s, patients: Int64s, headcount: int) -> tuple[Figures, Record]:
        """The figures of one name on some cases, and the columns of the table that they share."""
        values = np.array([self.values[case][column] for case in cases])
        is_there = np.array([self.present[case][column] for case in cases])
        shared: Record = {"cases": len(cases), "positives": int(is_there.sum()), "patients": len(np.unique(patients))}
        if unmeasured := int((is_there & np.isnan(values[:, 1])).sum()):
            shared["note"] = f"no distance for {count(unmeasured, 'stack')} without a predicted mask or a pixel spacing"
        return MeanFigures(dict(zip(overlap.METRICS, values.T, strict=True)), patients, headcount, ["dice"]), shared


def _depths(cache: Cache, rows: Rows) -> Floats | None:
    """The millimetres from the first slice of a stack to each of some of its rows, or None if it is no volume."""
    index = cache.stack_index
    stack = index.stack_of(rows[0])
    if not stack.gaps:
        return None
    return np.cumsum([0.0, *stack.gaps])[index.place[rows] - index.place[stack.rows[0]]]


def cases_of_masks(
    cache: Cache, given: Any, truth: Masks, rows: Rows, remarks: list[str], options: dict[str, Any]
) -> SegmentedCases:
    """Hold a segmenter, its results or some masks against the true ones. What is left out is added to `remarks`."""
    rows = np.intersect1d(rows, truth.rows)
    if not rows.size:
        raise SettingError("None of the rows has a mask.")
    given = given.masks if isinstance(given, LabelMap) else given
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray | str) and not hasattr(given, "names"):
        results = iter(given)
        first = list(islice(results, 1))
        if not first or not hasattr(first[0], "names"):
            raise SettingError("These are not the results of Segmenter.predict, or they have been used up.")
        names = first[0].names
        given = chain(first, results)
    elif hasattr(given, "segmenting") or isinstance(given, Masks):
        names = given.names
    else:
        raise SettingError(f"Masks are for a dp.Segmenter, its results or other masks, not a {type(given).__name__}.")
    cases = SegmentedCases([name for name in names if name in truth.names])
    if not cases.names:
        raise SettingError(f"The masks have none of the model's classes {names[:20]}, but {truth.names[:20]}.")
    if hasattr(given, "segmenting"):
        given = _run(given, cache, rows, remarks, options)
    predictions = _of_masks(cache, given, rows) if isinstance(given, Masks) else _of_results(cache, given)
    for stack_rows, masks_of in predictions:
        if (places := np.flatnonzero(np.isin(stack_rows, rows))).size:
            judged = stack_rows[places]
            predicted = (np.asarray(masks_of(names.index(name)), bool)[places] for name in cases.names)
            annotated = (_of_class(truth, judged, truth.names.index(name)) for name in cases.names)
            cases.add(cache, judged, zip(predicted, annotated, strict=True))
    if not cases.members:
        raise SettingError("None of the rows to evaluate has a predicted mask.")
    if (unjudged := len(rows) - sum(map(len, cases.members))) and not remarks:
        remarks.append(f"Left out {count(unjudged, 'image')} without a prediction.")
    return cases


def _run(segmenter: Any, cache: Cache, rows: Rows, remarks: list[str], options: dict[str, Any]) -> Iterator[Any]:
    from dicomprep.models.left_out import LeftOut

    left_out = LeftOut()
    caches = [cache, *options.pop("beside", ())]
    yield from segmenter.segmenting(caches, left_out, rows, **options)
    remarks += left_out.remarks()


def _of_results(cache: Cache, results: Iterable[Any]) -> Iterator[_Prediction]:
    for its_cache, rows, masks in results:
        if rows.max() >= len(cache) or (its_cache.identities(rows) != cache.identities(rows)).any():
            raise SettingError(f"These predictions are of another cache than {cache.path}. Predict on that.")
        yield rows, partial(lambda masks, kind: masks[:, kind], masks)


def _of_masks(cache: Cache, masks: Masks, rows: Rows) -> Iterator[_Prediction]:
    masks.check_cache(cache)
    index = cache.stack_index
    for number in np.unique(index.number[rows]).tolist():
        stack_rows = np.array(index.stacks[number].rows)
        stack_rows = stack_rows[np.isin(stack_rows, masks.rows)]
        yield stack_rows, partial(_of_class, masks, stack_rows)


def _of_class(masks: Masks, rows: Rows, kind: int) -> Booleans:
    return masks.take(rows, [kind])[:, 0]
