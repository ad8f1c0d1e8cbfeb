"""Assignments to Python variables."""

from collections.abc import Mapping
from typing import ClassVar

from kvlab.tasks.worlds import Worlds


class Code(Worlds):
    NAMES = tuple("abcdefghk")
    VOCABULARY = tuple("0123456789")
    OPERATIONS = ("copy", "swap", "set")
    FORMATS: ClassVar[Mapping[str, str]] = {
        "state": "{name} = {value}",
        "empty": "{name} = None",
        "swap": "{source}, {target} = {target}, {source}",
        "copy": "{target} = {source}",
        "set": "{target} = {value}",
        "increment": "{target} = {source} + 1",
        "question": "assert {name} ==",
        "answer": " {value}",
    }
