"""Looking an attribute up for one frame: in its functional groups, the shared ones, then the top level."""

from functools import cached_property

from dicomprep.readers.header.elements import Header


class Groups:
    """The headers that speak for one frame (PS3.3 C.7.6.16)."""

    def __init__(self, header: Header, frame: int) -> None:
        self.top = header
        self.index = frame

    @cached_property
    def _groups(self) -> list[Header]:
        per_frame = self.top.items("PerFrameFunctionalGroupsSequence")[self.index : self.index + 1]
        return per_frame + self.top.items("SharedFunctionalGroupsSequence")[:1]

    @property
    def enhanced(self) -> bool:
        return bool(self._groups)

    def items(self, macro: str) -> list[Header]:
        """The items of the sequence `macro`, the most specific first."""
        return [item for group in self._groups for item in group.items(macro)]

    def within(self, macro: str) -> list[Header]:
        """Those items, and then the top level."""
        return [*self.items(macro), self.top] if self._groups else [self.top]

    def numbers(self, macro: str, keyword: str) -> tuple[float, ...]:
        for header in self.within(macro):
            if found := header.numbers(keyword):
                return found
        return ()

    def number(self, macro: str, keyword: str) -> float | None:
        found = self.numbers(macro, keyword)
        return found[0] if found else None

    def in_vector(self, keyword: str) -> float | None:
        """The frame's own value of an attribute that has one for each frame, as in nuclear medicine."""
        values = self.top.numbers(keyword)
        return values[self.index] if self.index < len(values) else None

    def text(self, macro: str, keyword: str) -> str | None:
        for header in self.within(macro):
            if found := header.text(keyword):
                return found
        return None
