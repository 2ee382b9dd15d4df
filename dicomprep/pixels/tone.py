"""Settling, once per frame, which curve takes its stored values to 0..1."""

from typing import NamedTuple

from dicomprep.errors import Skip
from dicomprep.pixels.curves import Ramp, Rescale, Tone, Voi, window
from dicomprep.pixels.frame import Frame, Preset
from dicomprep.pixels.ranges import frame_range
from dicomprep.pixels.units import SCALES
from dicomprep.recipe import CT_WINDOWS, Recipe


class ChosenTone(NamedTuple):
    """The tone curve chosen for a frame, with the rule that chose it and any flags."""

    tone: Tone
    rule: str  # what the index records as `window_rule`
    flags: tuple[str, ...] = ()

    def columns(self) -> dict[str, object]:
        """The index columns that describe the tone."""
        voi = self.tone.voi
        ends = (
            {"window_low": voi.low, "window_high": voi.high} if isinstance(voi, Ramp) and self.rule != "colour" else {}
        )
        return {"window_rule": self.rule, "inverted": self.tone.invert, **ends}


def fixed_tone(frame: Frame, recipe: Recipe) -> ChosenTone | None:
    """The tone where the recipe and the header settle it, and None where it depends on the pixels."""
    rule = recipe.window
    if rule == "suv":
        if frame.suv_factor is None or frame.colour:
            raise Skip("missing-tag", "SUV needs a grey DICOM image with Units (0054,1001), or a volume file")
        return ChosenTone(
            Tone(frame.modality, Ramp(0.0, SCALES["suv"].high / frame.suv_factor), False, frame.padding), "suv"
        )
    if frame.colour:
        return ChosenTone(Tone(frame.modality, Ramp(0.0, 1.0)), "colour")
    if rule == "hu":
        return ChosenTone(Tone(frame.modality, Ramp(SCALES["hu"].low, SCALES["hu"].high), False, frame.padding), "hu")
    if isinstance(rule, tuple):
        return ChosenTone(_tone(frame, window(*rule)), "explicit")
    if rule in CT_WINDOWS:
        return ChosenTone(_tone(frame, window(*CT_WINDOWS[rule])), rule)
    if rule == "full" and frame.words.dtype.kind != "f":
        return ChosenTone(Tone(Rescale(), Ramp(*frame.stored_range), frame.invert, frame.padding), "full")
    if rule == "auto" and frame.presets:
        chosen = _pick(frame.presets, recipe.voi)
        preset = chosen or frame.presets[0]
        return ChosenTone(_tone(frame, preset.curve), preset.kind, () if chosen else ("voi-missing",))
    return None


def choose_tone(frame: Frame, recipe: Recipe, stack_range: Ramp | None = None) -> ChosenTone:
    """The tone of a frame. `stack_range` stands in for the frame's own under `scope="series"`."""
    if choice := fixed_tone(frame, recipe):
        return choice
    ramp = stack_range or frame_range(frame, recipe)
    if recipe.window in ("minmax", "percentile"):
        return ChosenTone(_tone(frame, ramp), str(recipe.window))
    return ChosenTone(_tone(frame, ramp), "minmax", ("guessed-window",))


def _tone(frame: Frame, voi: Voi) -> Tone:
    return Tone(frame.modality, voi, frame.invert, frame.padding)


def _pick(presets: tuple[Preset, ...], voi: str) -> Preset | None:
    kind, _, which = voi.partition(":")
    if kind == "first":
        return presets[0]
    if kind == "name":
        return next((preset for preset in presets if preset.name.lower() == which.strip()), None)
    of_kind = [preset for preset in presets if preset.kind == kind]
    return of_kind[int(which) - 1] if int(which) <= len(of_kind) else None
