"""Settling, once per frame, which curve takes its stored values to 0..1."""

from typing import NamedTuple

from dicomprep.pixels.curves import Ramp, Rescale, Tone, Voi, window
from dicomprep.pixels.frame import Frame, Offer
from dicomprep.pixels.hounsfield import HU_HIGH, HU_LOW
from dicomprep.pixels.ranges import data_range, measure
from dicomprep.recipe import CT_WINDOWS, Recipe


class Choice(NamedTuple):
    tone: Tone
    rule: str  # what the index records as `window_rule`
    flags: tuple[str, ...] = ()


def fixed_tone(frame: Frame, recipe: Recipe) -> Choice | None:
    """The tone where the recipe and the header settle it, and None where it depends on the pixels."""
    rule = recipe.window
    if frame.colour:
        return Choice(Tone(frame.modality, Ramp(0.0, 1.0)), "colour")
    if rule == "hu":
        return Choice(Tone(frame.modality, Ramp(HU_LOW, HU_HIGH), False, frame.padding), "hu")
    if isinstance(rule, tuple):
        return Choice(_tone(frame, window(*rule)), "explicit")
    if rule in CT_WINDOWS:
        return Choice(_tone(frame, window(*CT_WINDOWS[rule])), rule)
    if rule == "full" and frame.words.dtype.kind != "f":
        return Choice(Tone(Rescale(), Ramp(*frame.stored_range), frame.invert, frame.padding), "full")
    if rule == "auto" and frame.offers:
        chosen = _pick(frame.offers, recipe.voi)
        offer = chosen or frame.offers[0]
        return Choice(_tone(frame, offer.curve), offer.kind, () if chosen else ("voi-missing",))
    return None


def choose_tone(frame: Frame, recipe: Recipe, stack_range: Ramp | None = None) -> Choice:
    """The tone of a frame. `stack_range` stands in for the frame's own under `scope="series"`."""
    if choice := fixed_tone(frame, recipe):
        return choice
    ramp = stack_range or data_range([measure(frame, recipe)], recipe)
    if recipe.window in ("minmax", "percentile"):
        return Choice(_tone(frame, ramp), str(recipe.window))
    return Choice(_tone(frame, ramp), "minmax", ("guessed-window",))


def _tone(frame: Frame, voi: Voi) -> Tone:
    return Tone(frame.modality, voi, frame.invert, frame.padding)


def _pick(offers: tuple[Offer, ...], voi: str) -> Offer | None:
    kind, _, which = voi.partition(":")
    if kind == "first":
        return offers[0]
    if kind == "name":
        return next((offer for offer in offers if offer.name.lower() == which.strip()), None)
    of_kind = [offer for offer in offers if offer.kind == kind]
    return of_kind[int(which) - 1] if int(which) <= len(of_kind) else None
