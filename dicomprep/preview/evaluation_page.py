"""The page of an evaluation: a model's figures, its curves and its worst errors."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn import metrics
from sklearn.calibration import calibration_curve

from dicomprep.arrays import Booleans, Floats
from dicomprep.cache.writer import safe_output
from dicomprep.disk import PathLike, replacing
from dicomprep.errors import SettingError
from dicomprep.evaluation.evaluate import Evaluation
from dicomprep.evaluation.scored_cases import ScoredCases
from dicomprep.evaluation.segmented_cases import WorstSlice
from dicomprep.glossary import Record
from dicomprep.preview.page import render_page
from dicomprep.preview.tiles import Display, Tile, Window

#: The title of each metric, and what it says.
METRICS = {
    "auc": ("AUC", "How often a positive scores above a negative"),
    "average_precision": ("Average precision", "The mean precision over all thresholds"),
    "sensitivity": ("Sensitivity", "The share of the positives that are found"),
    "specificity": ("Specificity", "The share of the negatives that are spared"),
    "ppv": ("PPV", "The share of the flagged that are positive, at this prevalence"),
    "npv": ("NPV", "The share of the unflagged that are negative, at this prevalence"),
    "brier": ("Brier score", "The mean squared error of the probabilities"),
    "calibration_bias": ("Calibration bias", "The mean score less the prevalence; best at 0"),
    "calibration_slope": ("Calibration slope", "Best at 1; below that, the scores are too sure"),
    "mae": ("Mean absolute error", ""),
    "rmse": ("Root mean squared error", ""),
    "bias": ("Bias", "The mean of the prediction less the label"),
    "dice": ("Dice", "The mean over the stacks in which either mask has a voxel"),
    "surface_distance": ("Surface distance", "The mean distance between the two surfaces, in millimetres"),
    "hausdorff_95": ("Hausdorff 95", "The 95th percentile of that, in the worse direction"),
}
_ERRORS = 6  # of each kind, for each name
_WITH_PICTURES = 20  # names
_CURVE_POINTS = 400
_SIDE = 288
_TRUE_COLOUR = (90, 220, 120)
_PREDICTED_COLOUR = (255, 110, 90)


def check_page_path(path: PathLike) -> Path:
    """The path of the page, checked before any work is done."""
    path = safe_output(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"The page {path} must end in .html.")
    return path


def write_evaluation_page(path: Path, found: Evaluation, subject: str = "", window: Window = None) -> None:
    """Write the page. `subject` says which model and which rows it is about."""
    display = Display(found.cache.recipe, window)
    by_name: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in found.main_records():
        by_name[record["name"]][record["group"]].append(record)
    sections: list[Record] = [
        {"name": name, "groups": groups, "curves": [], "errors": {}} for name, groups in by_name.items()
    ]
    cases = found.cases
    for number, (name, section) in enumerate(zip(by_name, sections, strict=True)):
        if not isinstance(cases, ScoredCases):
            tiles = [_mask_tile(found, display, worst) for worst in cases.worst if worst.name == name]
            section["errors"] = {"The worst stacks. The annotation is green, and the prediction red": tiles}
            continue
        column = cases.names.index(name)
        if cases.rule.kind != "numbers":
            known = ~np.isnan(cases.targets[:, column])
            truth = cases.targets[known, column] >= 0.5
            section["curves"] = _curves(cases.scores[known, column], truth, cases.calls[known, column])
        if number < _WITH_PICTURES:
            section["errors"] = _worst_scores(found, display, cases, column)
    page = render_page(
        "evaluation.html", (), found=found, subject=subject, sections=sections, metrics=METRICS, display=display
    )
    with replacing(path) as temporary:
        temporary.write_text(page, "utf-8")


def _curves(scores: Floats, truth: Booleans, calls: Booleans) -> list[Record]:
    """The ROC, precision and calibration curves. A dot marks where the model operates, or each bin of the last."""
    if truth.all() or not truth.any():
        return []
    false_rates, sensitivities, _ = metrics.roc_curve(truth, scores)
    precisions, recalls, _ = metrics.precision_recall_curve(truth, scores)
    shares, means = calibration_curve(truth, scores, n_bins=int(np.clip(len(scores) // 20, 3, 10)), strategy="quantile")
    sensitivity = calls[truth].mean()
    operating = [(sensitivity, truth[calls].mean())] if calls.any() else []
    steps = np.repeat(recalls, 2)[1:-1], np.repeat(precisions[:-1], 2)  # as average precision sums them
    return [
        _curve(
            "ROC", "1 − specificity", "Sensitivity", (false_rates, sensitivities), [(calls[~truth].mean(), sensitivity)]
        ),
        _curve("Precision and recall", "Sensitivity", "PPV", steps, operating, (truth.mean(), truth.mean())),
        _curve(
            "Calibration", "Mean score", "Share of positives", (means, shares), list(zip(means, shares, strict=True))
        ),
    ]


def _curve(
    title: str, x: str, y: str, line: tuple[Floats, Floats], dots: list[tuple], chance: tuple[float, float] = (0, 1)
) -> Record:
    """A chart in a square of 100, whose y runs down. `chance` is the height of the dashed line at its two ends."""
    places = np.unique(np.linspace(0, len(line[0]) - 1, _CURVE_POINTS).round().astype(int))

    def on_chart(across: float, up: float) -> tuple[float, float]:
        return round(100 * float(across), 1), round(100 - 100 * float(up), 1)

    return {
        "title": title,
        "x": x,
        "y": y,
        "points": list(map(on_chart, line[0][places], line[1][places])),
        "dots": [on_chart(*dot) for dot in dots],
        "chance": list(map(on_chart, (0, 1), chance)),
    }


def _worst_scores(found: Evaluation, display: Display, cases: ScoredCases, column: int) -> dict[str, list[Tile]]:
    """The cases on which a model is most wrong about one name. Of several images, the middle one is shown."""
    scores = cases.scores[:, column]
    targets = cases.targets[:, column]
    calls = cases.calls[:, column]
    kinds = {"Missed, with the lowest scores": (targets >= 0.5) & ~calls}
    kinds["False alarms, with the highest scores"] = (targets < 0.5) & calls
    if cases.rule.kind == "numbers":
        kinds = {"The largest errors": ~np.isnan(targets)}
    errors: dict[str, list[Tile]] = {}
    for title, is_of_kind in kinds.items():
        (places,) = np.nonzero(is_of_kind)
        errors[title] = []
        for case in places[np.argsort(-np.abs(scores - targets)[places], kind="stable")[:_ERRORS]]:
            row = int(cases.members[case][len(cases.members[case]) // 2])
            caption = f"Score {scores[case]:.3g}" + f", label {targets[case]:.3g}" * (cases.rule.kind == "numbers")
            errors[title].append(Tile(display.picture(found.cache[row], _SIDE), caption, _place_of(found, row)))
    return errors


def _mask_tile(found: Evaluation, display: Display, worst: WorstSlice) -> Tile:
    picture = display.picture(found.cache[worst.row], _SIDE)
    size = tuple(round(side * _SIDE / max(picture.size)) for side in picture.size)
    pixels = np.array(picture.resize(size).convert("RGB"))  # type: ignore[arg-type]
    for mask, colour, width in ((worst.truth, _TRUE_COLOUR, 2), (worst.predicted, _PREDICTED_COLOUR, 1)):
        inside = np.array(Image.fromarray(mask.astype(np.float32)).resize(size, Image.Resampling.BOX)) > 0  # type: ignore[arg-type]
        pixels[inside & ~ndimage.binary_erosion(inside, iterations=width)] = colour
    return Tile(Image.fromarray(pixels), f"Dice {worst.dice:.3f}", _place_of(found, worst.row))


def _place_of(found: Evaluation, row: int) -> str:
    return f"row {row}, {found.cache.columns('path')[0][row]}"
