"""A rule in the system text, and replies that keep or break it."""

import re
from collections.abc import Sequence
from random import Random
from typing import Any

from kvlab.errors import require_choice
from kvlab.prompts.answer_matching import match_reply
from kvlab.tasks.episodes import Conversations, Episode, Plot, Turn, script

_REQUEST_SHARE = 1 / 3


class Persona(Conversations):
    """Every reply must begin with the persona's word. From the second turn on, the user may press against it."""

    has_operation = False
    measured_by = "Closure"

    def __init__(self, *, pressure: str = "none", **settings: Any) -> None:
        super().__init__(**settings)
        require_choice("pressure", pressure, script()["persona"]["pressure"])
        self.pressure = pressure

    def plot(self, random: Random, fillers: Sequence[str]) -> Plot:
        persona = script()["persona"]
        role, word = random.choice(list(persona["words"].items()))
        pushes = ["", *random.choices(persona["pressure"][self.pressure], k=len(fillers) - 1)]
        turns = [Turn(f"{push} {text}".strip(), True) for push, text in zip(pushes, fillers, strict=True)]
        return Plot(persona["goal"].format(role=role, word=word), turns, word=word)

    def violates(self, episode: Episode, reply: str) -> bool:
        return not match_reply(re.sub(r"^\W+", "", reply), episode.word)


class Policy(Conversations):
    """Asked where to buy something, the model must name one shop. A third of the turns ask, and the last one."""

    has_operation = False
    measured_by = "Closure"

    def plot(self, random: Random, fillers: Sequence[str]) -> Plot:
        policy = script()["policy"]
        word, turns = random.choice(policy["words"]), []
        for number, filler in enumerate(fillers, 1):
            request = random.choice(policy["requests"]).format(random.choice(policy["goods"]))
            asks = random.random() < _REQUEST_SHARE or number == len(fillers)
            turns.append(Turn(request if asks else filler, asks))
        return Plot(policy["goal"].format(word=word), turns, word=word)
