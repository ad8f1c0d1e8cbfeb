"""Objects in lettered boxes."""

from collections.abc import Mapping
from typing import ClassVar

from kvlab.tasks.worlds import Worlds


class Boxes(Worlds):
    NAMES = tuple("ABCDEFGHJ")
    VOCABULARY = (
        *("key", "hat", "cup", "map", "pen", "book", "ball", "coin"),
        *("ring", "shoe", "apple", "rock", "bell", "fork", "lamp", "watch"),
    )
    OPERATIONS = ("swap",)
    FORMATS: ClassVar[Mapping[str, str]] = {
        "state": "Box {name} contains the {value}.",
        "empty": "Box {name} contains nothing.",
        "swap": "Swap the contents of Box {source} and Box {target}.",
        "copy": "Copy the contents of Box {source} over those of Box {target}.",
        "set": "Replace the contents of Box {target} with the {value}.",
        "question": "Box {name} now contains the",
        "answer": " {value}",
    }
