"""The turn that shows a frame as images of its plane usually are.

Axial and coronal images have the patient's left on the right, and sagittal ones the back. The back is at the bottom of
axial images, and the feet are at the bottom of the others.
"""

from collections.abc import Sequence

from dicomprep.space.geometry import Turn

Direction = Sequence[float]
_LETTERS = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "H": (0, 0, 1), "F": (0, 0, -1)}
_USUAL = ("PF", "LF", "LP")  # rightwards and downwards, by the axis of the normal


def from_cosines(cosines: Sequence[float]) -> Turn:
    """The turn that brings a frame into its usual view, going by its Image Orientation (Patient)."""
    a, b, c, d, e, f = cosines
    normal = [abs(b * f - c * e), abs(c * d - a * f), abs(a * e - b * d)]
    return _turn_to(_USUAL[normal.index(max(normal))], cosines[:3], cosines[3:])


def from_letters(letters: str) -> Turn:
    """From Patient Orientation, such as "L\\F". One that can't be read needs no turn."""
    directions = _directions(letters)
    return from_cosines([*directions[0], *directions[1]]) if directions else Turn()


def letters_of(cosines: Sequence[float]) -> str:
    """Image Orientation (Patient) as Patient Orientation, such as "A\\FR". A slight tilt gets no letter."""
    words = []
    for direction in (cosines[:3], cosines[3:]):
        shares = {letter: _dot(direction, axis) for letter, axis in _LETTERS.items()}
        words.append(
            "".join(sorted((one for one in shares if shares[one] > 0.4), key=shares.__getitem__, reverse=True))
        )
    return "\\".join(words)


def of_mammogram(letters: str, laterality: str | None) -> Turn:
    """Breasts hang back to back: a left one with its chest wall on the left. The outer side or the head is up."""
    directions = _directions(letters)
    if not directions or laterality not in ("L", "R"):
        return Turn()
    forwards, inwards = ("A", "R") if laterality == "L" else ("P", "L")
    if {"H", "F"} & set(letters.upper()):  # an oblique or lateral view
        directions = _directions(letters.upper().replace("L", "").replace("R", "")) or directions
        inwards = "F"
    return _turn_to(forwards + inwards, *directions)


def _directions(letters: str) -> list[Direction]:
    """The main directions of a row and a column, or none."""
    firsts = [word.strip()[:1] for word in letters.upper().split("\\")]
    directions: list[Direction] = [_LETTERS[letter] for letter in firsts if letter in _LETTERS]
    return directions if len(directions) == len(firsts) == 2 and not _dot(*directions) else []


def _turn_to(wanted: str, row: Direction, column: Direction) -> Turn:
    right, down = (_LETTERS[letter] for letter in wanted)
    straight = _dot(row, right), _dot(column, down)
    swapped = _dot(row, down), _dot(column, right)
    transposed = abs(swapped[0]) + abs(swapped[1]) > abs(straight[0]) + abs(straight[1])
    along_row, along_column = swapped if transposed else straight
    return Turn(along_row < 0, along_column < 0, transposed)


def _dot(one: Direction, other: Direction) -> float:
    return one[0] * other[0] + one[1] * other[1] + one[2] * other[2]
