"""What all exercises share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from tcwork.ui import cards, words
from tcwork.ui.display import show_html

State = Literal["solved", "wrong", "untested", "unattempted"]
_OPENINGS: dict[State, tuple[words.Tone, str]] = {
    "solved": ("good", "Solved."),
    "wrong": ("bad", "Not yet."),
    "untested": ("slow", "Not tested."),
    "unattempted": ("neutral", "Your turn."),
}


@dataclass(frozen=True, repr=False)
class Mark:
    state: State
    message: str
    checked_on: str = "Python"
    footnote: str = ""

    def __bool__(self) -> bool:
        return self.state == "solved"

    def __repr__(self) -> str:
        return f"{_OPENINGS[self.state][1]} {self.message}"

    def _ipython_display_(self) -> None:
        tone, opening = _OPENINGS[self.state]
        html = cards.note(tone, self.message, f"{cards.SIGNS[tone]} {opening}")
        show_html(html + (self.footnote and cards.soft(self.footnote)), repr(self))


UNATTEMPTED = Mark("unattempted", "Edit the cell, and run it again.")


@dataclass(frozen=True)
class Exercise(ABC):
    id: str  # the key in progress files, so it never changes
    number: str  # the lesson, and the place in it
    title: str
    needs_gpu: ClassVar[bool] = False

    @abstractmethod
    def mark(self, answer: object) -> Mark: ...
