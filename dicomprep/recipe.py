"""The settings that turn a frame into a plane."""

import dataclasses
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dicomprep.checks import one_of, suggest, whole, within
from dicomprep.disk import PathLike, bundled
from dicomprep.errors import SettingError
from dicomprep.text import read_text

#: Centre and width in Hounsfield units. Recipes store the names, so these values never change.
CT_WINDOWS = {
    "brain": (40.0, 80.0),
    "subdural": (75.0, 215.0),
    "stroke": (40.0, 40.0),
    "lung": (-600.0, 1500.0),
    "mediastinum": (50.0, 350.0),
    "soft-tissue": (40.0, 400.0),
    "liver": (30.0, 150.0),
    "bone": (400.0, 1800.0),
}
#: The rules that store physical units, on the scales of `pixels/units.py`.
UNITS = ("hu", "suv")
WINDOW_RULES = ("auto", "minmax", "percentile", "full", *UNITS)
LARGEST_SIDE = 16384

_CHOICES = {
    "fit": ("pad", "stretch", "crop"),
    "dtype": ("uint8", "uint16"),
    "decode": ("exact", "fast", "faster"),
    "filter": ("bilinear", "bicubic"),
    "scope": ("frame", "series"),
    "flip": ("none", "left", "right"),
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """The settings that turn frames into planes. Caches and checkpoints store theirs.

    Args:
        size: A plane's side, or its height and width.
        fit: How a frame of another shape is fitted: "pad", "stretch" or "crop".
        dtype: "uint8" or "uint16"; by default uint8, unless `window` needs more.
        window: "auto" for the file's own, "minmax", "percentile", "full", "hu", "suv", the name of a CT window such as
            "lung", or a centre and a width.
        decode: "exact"; or "fast" or "faster", which decode JPEG 2000 and JPEG at a lower resolution.
        filter: "bilinear" or "bicubic". Both are antialiased.
        voi: Which of a file's windows "auto" takes: "first", "window:2", "lut:1" or "name:TEXT".
        percentiles: The darkest and the brightest percentile, for `window="percentile"`.
        scope: "frame", or "series" for one range in each stack.
        trim: Cut empty background away. The frames of one file are cut alike.
        flip: "left" or "right" mirrors frames so that the anatomy is on that side, again alike in one file.
        orient: Turn and mirror frames to the usual display for their plane.
        spacing: Millimetres for each plane pixel. Frames are cropped or padded about their centre, whatever `fit` is.
        every: Keep only every so many frames of a file, such as a video, from the first on.

    Examples:
        >>> dp.Recipe(size=(512, 256), window=(40, 400))
        Recipe(size=(512, 256), fit='pad', dtype='uint8', window=(40.0, 400.0))
        >>> dp.Recipe.load("ct-hu").replace(size=512, spacing=0.8).dtype
        'uint16'
    """

    size: int | tuple[int, int]
    fit: str
    dtype: str
    window: str | tuple[float, float]
    decode: str
    filter: str
    voi: str
    percentiles: tuple[float, float]
    scope: str
    trim: bool
    flip: str
    orient: bool
    spacing: float | None
    every: int = 1  # also for a recipe that was pickled without one, in a saved agent

    def __init__(
        self,
        size: int | tuple[int, int] | str = 224,
        fit: str = "pad",
        dtype: str | None = None,
        window: str | tuple[float, float] = "auto",
        decode: str = "exact",
        *,
        filter: str = "bilinear",
        voi: str = "first",
        percentiles: tuple[float, float] = (0.5, 99.5),
        scope: str = "frame",
        trim: bool = False,
        flip: str = "none",
        orient: bool = False,
        spacing: float | None = None,
        every: int = 1,
        **unknown: object,
    ) -> None:
        for key in unknown:
            names = [field.name for field in dataclasses.fields(self)]
            raise SettingError(f"A recipe has no setting {key!r}. {suggest(key, names)}")
        for name, switch in {"trim": trim, "orient": orient}.items():
            if not isinstance(switch, bool):
                raise SettingError(f"{name} must be true or false, not {switch!r}.")
        height, width = parse_size(size)
        window = parse_window(window)
        if dtype is None:
            dtype = "uint16" if window in UNITS else "uint8"
        dtype = getattr(dtype, "__name__", dtype)
        choices = {"fit": fit, "dtype": dtype, "decode": decode, "filter": filter, "scope": scope, "flip": flip}
        vars(self).update(
            {name: one_of(name, word, _CHOICES[name]) for name, word in choices.items()},
            size=height if height == width else (height, width),
            window=window,
            voi=_parse_voi(voi),
            percentiles=_parse_percentiles(percentiles),
            trim=trim,
            orient=orient,
            spacing=None if spacing is None else within("spacing, in millimetres,", spacing, 1e-4, 1e3),
            every=whole("every", every),
        )
        if self.window in UNITS and self.dtype != "uint16":
            units = "Hounsfield units" if self.window == "hu" else "SUV"
            raise SettingError(f"window {self.window!r} needs dtype 'uint16': uint8 can't hold {units}.")
        if self.voi != "first" and self.window != "auto":
            raise SettingError(f"voi {self.voi!r} picks one of the file's windows, so it needs window 'auto'.")
        if self.scope == "series" and self.window not in ("minmax", "percentile"):
            raise SettingError(
                f"scope 'series' needs window 'minmax' or 'percentile', not {self.window!r}. "
                "Change the window, or set scope to 'frame'."
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of a plane."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @property
    def itemsize(self) -> int:
        """The bytes in a pixel of a plane."""
        return 1 if self.dtype == "uint8" else 2

    @classmethod
    def load(cls, name: PathLike, encoding: str | None = None) -> "Recipe":
        """Load a preset by its name, or a TOML file by its path.

        Args:
            name: Such as "chest-xray" or "mine.toml".
            encoding: The file's, if it is not UTF-8, UTF-16 or Windows-1252.
        """
        path = presets().get(name) if isinstance(name, str) else None
        path = path or Path(name).expanduser()
        if not path.is_file():
            raise SettingError(f"{os.fspath(name)!r} is neither a preset nor a file. {suggest(name, presets())}")
        try:
            pairs = tomllib.loads(read_text(path, encoding).replace("\xa0", " "))
            settings = {key.strip().lower(): value for key, value in pairs.items()}
            if len(settings) < len(pairs):
                raise SettingError("A setting is given twice, in different cases.")
            if not settings:
                raise SettingError("It holds no setting. `dicomprep recipes NAME` prints one to start from.")
            return cls(**settings)
        except tomllib.TOMLDecodeError as error:
            raise SettingError(
                f'{path} is not valid TOML: {error}. Write lines such as fit = "pad", with straight quotes.'
            ) from error
        except SettingError as error:
            raise SettingError(f"{path}: {error}") from error

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some settings changed. A new window resets the settings that can't go with it.

        Args:
            **changes: Settings by name, as the class takes them.
        """
        window = parse_window(changes.get("window", self.window))
        implied: dict[str, Any] = {
            "dtype": "uint16" if window in UNITS else self.dtype,
            "scope": self.scope if window in ("minmax", "percentile") else "frame",
            "voi": self.voi if window == "auto" else "first",
        }
        return Recipe(**self.to_dict() | implied | changes)

    def to_dict(self) -> dict[str, Any]:
        """Every setting; `Recipe(**settings)` gives the recipe back, also after a trip through JSON."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        usual = Recipe().to_dict()
        shown = ("size", "fit", "dtype", "window")
        return f"Recipe({_spell({k: v for k, v in self.to_dict().items() if k in shown or v != usual[k]})})"


def _spell(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in settings.items())


def differences(one: Recipe, other: Recipe) -> str:
    """The settings in which two recipes differ, such as "size=224 against size=256"."""
    a = one.to_dict()
    b = other.to_dict()
    return " against ".join(_spell({key: side[key] for key in a if a[key] != b[key]}) for side in (a, b))


def as_recipe(recipe: Recipe | PathLike | None, encoding: str | None = None) -> Recipe:
    """A recipe from a `Recipe`, a preset's name, a path, or None for the defaults."""
    if recipe is None or isinstance(recipe, Recipe):
        return recipe or _DEFAULT
    if not isinstance(recipe, str | os.PathLike):
        raise SettingError(f"recipe must be a Recipe, a preset's name or a path, not {recipe!r}.")
    return Recipe.load(recipe, encoding)


def presets() -> dict[str, Path]:
    """The file of each preset, by name."""
    return {path.stem: path for path in sorted(bundled("configs").glob("*.toml"))}


def preset_name(recipe: Recipe) -> str | None:
    """The preset that a recipe equals, if there is one."""
    return next((name for name, path in presets().items() if Recipe.load(path) == recipe), None)


def parse_size(size: object, name: str = "size") -> tuple[int, int]:
    """Height and width from 224, (256, 128) or "256x128"."""
    sides = size
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×,]\s*(\d+)\s*)?", size)):
        sides = (int(match[1]), int(match[2] or match[1]))
    try:
        height, width = sides if isinstance(sides, tuple | list) else (sides, sides)
        if max(whole(name, height), whole(name, width)) <= LARGEST_SIDE:
            return int(height), int(width)
    except ValueError:
        pass
    raise SettingError(
        f"{name} must be a whole number from 1 to {LARGEST_SIDE}, or a height and width such as 512x256, not {size!r}."
    )


def parse_view_size(size: object) -> tuple[int, ...]:
    """A size as for `parse_size`, or a depth, height and width."""
    if isinstance(size, tuple | list) and len(size) == 3:
        return parse_size(size[0])[0], *parse_size(size[1:])
    return parse_size(size)


def parse_window(window: object, rules: tuple[str, ...] = WINDOW_RULES) -> str | tuple[float, float]:
    """One of `rules`, the name of a CT window, or a centre and width from (40, 400) or "40,400"."""
    if isinstance(window, str) and not re.search(r"\d", window):
        return one_of("window", re.sub(r"[ _]", "-", window.strip()), (*rules, *CT_WINDOWS))
    pair = _pair(window)
    if pair is None or pair[1] <= 0:
        raise SettingError(f"window must be a name, or a centre and a positive width such as 40,400, not {window!r}.")
    return pair


def _parse_percentiles(percentiles: object) -> tuple[float, float]:
    pair = _pair(percentiles)
    if pair is None or not 0 <= pair[0] < pair[1] <= 100:
        raise SettingError(f"percentiles must be two rising numbers from 0 to 100, not {percentiles!r}.")
    return pair


def _pair(value: object) -> tuple[float, float] | None:
    if not isinstance(value, Iterable):
        return None
    try:
        first, second = map(float, re.split(r"[,/:]", value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return None
    return (first, second) if math.isfinite(first) and math.isfinite(second) else None


def _parse_voi(voi: object) -> str:
    word = str(voi).strip().lower()
    if not re.fullmatch(r"first|(window|lut)(:[1-9]\d*)?|name:.+", word):
        raise SettingError(
            f"voi can't be {voi!r}. {suggest(word, ['first', 'window', 'lut', 'window:2', 'lut:2', 'name:TEXT'])}"
        )
    return f"{word}:1" if word in ("window", "lut") else word


_DEFAULT = Recipe()
