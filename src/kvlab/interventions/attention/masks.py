"""The closure conditions. Each hides some tokens from those that stand a window or more after them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvlab.engine import views
from kvlab.prompts.tokens import At, Tokens
from kvlab.tasks.episodes import GOAL, NOTES

NONE, WINDOW, WINDOW_SINK, GOAL_ONLY, OTHER_SPAN = CLOSURES = ("none", "window", "window_sink", "goal", "other_span")
BEFORE, CLOSING, AFTER = PHASES = ("before", "closing", "after")


@dataclass(frozen=True)
class ClosureMask:
    closure: str
    window: int

    @property
    def labels(self) -> dict[str, object]:
        return {"closure": self.closure, "window": self.window}

    @property
    def slides(self) -> bool:
        return self.closure in (WINDOW, WINDOW_SINK)

    def views(self, prompts: Sequence[Tokens]) -> tuple[views.View, ...]:
        if self.slides:
            return (views.window(self.window, sink=self.closure == WINDOW_SINK),)
        span = At([self.limited(prompt, 0) for prompt in prompts])
        return () if self.closure == NONE else (views.window(self.window, span=span),)

    def limited(self, prompt: Tokens, end: int) -> Sequence[int]:
        """The positions that it hides in time, as far as `end` where they go on for ever."""
        if self.slides:
            return range(self.closure == WINDOW_SINK, end)
        if self.closure == OTHER_SPAN:
            return prompt.positions(NOTES)[-len(prompt.positions(GOAL)) :]
        return prompt.positions(GOAL) if self.closure == GOAL_ONLY else []

    def acts_before(self, prompt: Tokens, end: int) -> bool:
        return any(first + self.window < end for first in self.limited(prompt, end)[:1])

    def phase(self, prompt: Tokens, start: int) -> str:
        """Where the goal stands against the window of a reply's first token, whether or not it is masked."""
        goal = prompt.positions(GOAL)
        return AFTER if start - goal[-1] >= self.window else CLOSING if start - goal[0] >= self.window else BEFORE

    def uniform_share(self, prompt: Tokens, reply: Sequence[int]) -> float:
        """The GAR of attention that is spread evenly over all that the mask leaves visible."""
        goal, limited = prompt.positions(GOAL), self.limited(prompt, reply[-1])
        passed = np.array(reply) - self.window
        lost = np.searchsorted(goal, passed, "right") * (self.slides or self.closure == GOAL_ONLY)
        return float(((len(goal) - lost) / (np.array(reply) + 1 - np.searchsorted(limited, passed, "right"))).mean())
