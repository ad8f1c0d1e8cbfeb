"""Follow a state through a list of moves: Q8, D8, or any system given as a table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

from kvlab.errors import MAX_STEPS, KvlabError, require_choice, require_count
from kvlab.prompts.spans import Text
from kvlab.tasks.base import Task, checked_sizes
from kvlab.tasks.examples import Example, Question
from kvlab.tasks.system import State, System, Walk

FORMATS = ("upfront", "unnumbered", "interleaved")
STEP = "step"
_PATIENCE = 5000  # draws in a row that may fail before the walks count as used up


class Transitions(Task):
    """The prompt has the spans `moves` and `start`. Each line after it is a step, with its `cell` and `phase`."""

    measured_by = "Tracking"
    has_operation, has_steps = False, True
    is_randomly_ordered = True
    question_in_reply = True
    operation_span = "start"
    donor_advice = "this task has none: use intervention=state_edit"

    def __init__(
        self,
        table: str | Mapping[str, Mapping[str, str]] | None = None,
        *,
        path: str | Path | None = None,
        num_moves: int = 8,
        format: str = "upfront",
        train_size: int = 320,
        val_size: int = 64,
        test_size: int = 256,
        batch_size: int = 8,
        **settings: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **settings)
        if (table is None) == (path is None):
            raise KvlabError("Give either a table (q8, d8 or a dict) or a path. For a file, use task=transitions.")
        if path is not None:
            self.system = System.read(Path(str(path)).expanduser())
        else:
            self.system = System.built_in(table) if isinstance(table, str) else System(table)
        self.sizes = checked_sizes(train_size, val_size, test_size)
        require_count("task.num_moves", num_moves, least=2, most=MAX_STEPS)
        require_choice("format", format, FORMATS)
        self.num_moves, self.format = num_moves, format
        self.leads_are_given = format == "interleaved"
        self.walks: dict[str, Walk] = {}  # of the examples made so far, by their name

    @property
    def views(self) -> dict[str, list[str] | None]:
        return {"open": None}

    def make_examples(self, split: str) -> list[Example]:
        """A small system may have fewer sequences than the split's size, and then gives all that it has."""
        random = Random(f"{self.seed} {split}")
        walks: dict[Walk, None] = {}
        failures = 0
        while len(walks) < self.sizes[split] and failures < _PATIENCE:
            walk, failures = self.draw(random), failures + 1
            if walk.split == split and walk not in walks:
                walks[walk], failures = None, 0
        if not walks:
            raise KvlabError(f"With {self.num_moves} moves, the {split} split has no sequence. Raise task.num_moves.")
        named = {f"{split} sequence {number}": walk for number, walk in enumerate(walks)}
        self.walks |= named
        return [self.example(name, walk) for name, walk in named.items()]

    def draw(self, random: Random) -> Walk:
        return self.system.walk(random.choice(self.system.states), random.choices(self.system.moves, k=self.num_moves))

    def example(self, name: str, walk: Walk) -> Example:
        def asking(text: str, state: State, role: str) -> Question:
            return Question(text, line(state), role, tuple(map(line, self.system.in_cells(state))))

        steps = tuple(asking(self.lead(walk, step), state, STEP) for step, state in enumerate(walk.states) if step)
        return Example(
            name, self.spans(walk), (asking("Final:", walk.states[-1], "all"),), group=walk.identity, steps=steps
        )

    def spans(self, walk: Walk, steps: int = 0) -> dict[str, Text]:
        """The prompt, and the scratchpad's first lines."""
        spans: dict[str, Text] = {}
        if self.format == "upfront":
            spans["moves"] = "Moves:\n" + "".join(f"{step} {move}\n" for step, move in enumerate(walk.moves, 1))
        elif self.format == "unnumbered":
            spans["moves"] = f"Moves: {' '.join(walk.moves)}\n"
        spans["start"] = f"States:\n{self.lead(walk, 0)}{line(walk.states[0])}"
        return spans | {f"step{step}": self._line(walk, step) for step in range(1, steps + 1)}

    def before_phase(self, walk: Walk, step: int) -> dict[str, Text]:
        """The text up to this step's phase. Its unfinished line is the span `current`."""
        return self.spans(walk, step - 1) | {"current": self._line(walk, step)[:-2]}

    def lead(self, walk: Walk, step: int) -> str:
        if self.format == "unnumbered":
            return "="
        return f"{step} {walk.moves[step - 1]}" if self.leads_are_given and step else str(step)

    def floor(self, questions: Sequence[Question], view: str) -> float:
        """Guess the phase from the cell and, where the true line before is in sight, from that line's phase."""
        return self.system.best_guess(self.num_moves, knows_last_phase=questions[0].role == STEP)

    def _line(self, walk: Walk, step: int) -> list[Text]:
        cell, phase = walk.states[step]
        return [self.lead(walk, step), " ", {"cell": cell}, {"bar": "|"}, {"phase": phase}, "\n"]


def line(state: State) -> str:
    return f" {state}\n"
