"""What a checkpoint says of its model, for `dicomprep info`."""

from typing import Any, NamedTuple

from dicomprep.disk import PathLike
from dicomprep.models.channel_filters import Input
from dicomprep.models.checkpoints import metadata_of
from dicomprep.models.classifier import population_in
from dicomprep.recipe import Recipe, preset_name
from dicomprep.text import printable


class CheckpointSummary(NamedTuple):
    """The facts that a user of a checkpoint needs, by their titles. Those that it doesn't have are left out."""

    facts: dict[str, Any]

    @classmethod
    def of(cls, path: PathLike) -> "CheckpointSummary":
        about = metadata_of(path)
        facts = {"model": about.get("kind", "segmenter"), "names": about["names"]}
        facts["networks"] = len(about.get("ensemble", [about]))
        if settings := about.get("segmenter"):
            series = list(map(Input.from_dict, settings["inputs"]))
            facts["recipe"] = [_describe_recipe(one.recipe) for one in series]
            facts["population"] = [one.describe() for one in series]
            facts |= {name: settings.get(name) for name in ("patches", "activation", "threshold")}
        else:
            facts["recipe"] = _describe_recipe(Recipe(**about["recipe"]))
            facts["population"] = str(population_in(about)) or "any image"
            facts["sample"] = about.get("sample")
        facts["cohort"] = about.get("cohort")
        if calibration := about.get("calibration"):
            facts["calibration"] = {name: calibration[name] for name in ("samples", "aim", "tta")}
            facts["thresholds"] = calibration["thresholds"]
        return cls({title: fact for title, fact in facts.items() if fact})

    def to_dict(self) -> dict[str, Any]:
        return self.facts

    def __str__(self) -> str:
        return "\n".join(printable(f"{title.capitalize():<13}{_as_text(fact)}") for title, fact in self.facts.items())


def _describe_recipe(recipe: Recipe) -> str:
    return f"{name}: {recipe}" if (name := preset_name(recipe)) else str(recipe)


def _as_text(fact: object) -> str:
    if isinstance(fact, dict):
        return ", ".join(f"{name} {value}" for name, value in fact.items() if value)
    return ", ".join(fact) if isinstance(fact, list) else str(fact)
