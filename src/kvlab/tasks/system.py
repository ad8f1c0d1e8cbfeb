"""A transition system, read from its table, and walks through it."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from kvlab.errors import KvlabError, require_choice, unknown
from kvlab.tasks.examples import fingerprint

BUILT_IN = ("q8", "d8")
_STATE = re.compile(r"\s*([^\s|]+)\s*\|\s*([^\s|]+)\s*")
_ROW = "A|0: {a: C|0, b: B|0}"
_MAX_DEPTH = 8  # a table has 3 levels
_SPLIT_MOVES = 8
_SPLIT_OF_DIGIT = ("train", "train", "train", "val", "test")


class State(NamedTuple):
    cell: str
    phase: str

    def __str__(self) -> str:
        return f"{self.cell}|{self.phase}"


@dataclass(frozen=True)
class Walk:
    moves: tuple[str, ...]
    states: tuple[State, ...]  # the start, and then the state after each move

    @cached_property
    def identity(self) -> str:
        """Walks that differ only in their first phase are one unit, and serve as each other's donors."""
        return fingerprint((self.states[0].cell, self.moves))

    @property
    def split(self) -> str:
        """It depends on no seed or size, and a longer walk stays in the split of its first moves."""
        opening = fingerprint((self.states[0].cell, self.moves[:_SPLIT_MOVES]))
        return _SPLIT_OF_DIGIT[int(opening, 16) % len(_SPLIT_OF_DIGIT)]


class System:
    def __init__(self, table: object) -> None:
        """`table` maps each state, written cell|phase, to the state that each move leads to."""
        self.table = _complete(table)
        self.states = sorted(self.table)
        self.moves = sorted(self.table[self.states[0]])

    @classmethod
    def built_in(cls, name: str) -> Self:
        require_choice("built-in table", name, BUILT_IN)
        return cls.read(Path(str(files("kvlab.tasks") / "tables" / f"{name}.yaml")))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(yaml.load(path.read_bytes(), _TextLoader))
        except KvlabError as error:
            raise KvlabError(f"{path}: {error}") from None
        except OSError as error:
            raise KvlabError(f"{path} can't be read: {error.strerror}. Give task.path a YAML table.") from None
        except yaml.YAMLError as error:
            cause = " ".join(str(error).replace('in "<byte string>"', "").split())
            raise KvlabError(f"{path} is not a YAML table: {cause} Write UTF-8 lines such as {_ROW}") from None

    def walk(self, start: State, moves: Sequence[str]) -> Walk:
        return Walk(tuple(moves), tuple(accumulate(moves, self.after, initial=start)))

    def after(self, state: State, move: str) -> State:
        return self.table[state][move]

    def in_cells(self, *states: State) -> list[State]:
        """These states, and then the others of their cells."""
        cells = {state.cell for state in states}
        return list(dict.fromkeys([*states, *(other for other in self.states if other.cell in cells)]))

    def best_guess(self, num_moves: int, knows_last_phase: bool) -> float:
        """How often the likeliest phase is right, given the cell, at the step where that does best."""
        shares, best = dict.fromkeys(self.states, 1 / len(self.states)), 0.0
        for _ in range(num_moves):
            before, shares = shares, dict.fromkeys(self.states, 0.0)
            given: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
            for state, move in product(self.states, self.moves):
                after, share = self.after(state, move), before[state] / len(self.moves)
                shares[after] += share
                given[after.cell, state.phase * knows_last_phase][after.phase] += share
            best = max(best, sum(max(phases.values()) for phases in given.values()))
        return best


class _TextLoader(yaml.BaseLoader):
    """Every name stays text, so a move may be `no` or `01`. A repeated key is refused, not overwritten."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise KvlabError(f"The table is nested too deeply. Write one line for each state, such as {_ROW}")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise KvlabError(f"A key of the table is not text. Write one line for each state, such as {_ROW}")
        _require_distinct(str(key.value) for key, _ in node.value)
        return super().construct_mapping(node, deep)


def _complete(given: object) -> dict[State, dict[str, State]]:
    if not isinstance(given, Mapping) or not given:
        raise KvlabError(f"The table needs one line for each state, such as {_ROW}")
    _require_distinct(str(_state(name)) for name in given)
    table = {}
    for name, row in given.items():
        if not isinstance(row, Mapping) or not row:
            raise KvlabError(f"The state {name} lists no moves. Write it as in {_ROW}")
        table[_state(name)] = {_move(move): _state(target, f" ({name} by {move})") for move, target in row.items()}
    moves = sorted({move for row in table.values() for move in row})
    if gaps := [f"{state} by {move}" for state, row in table.items() for move in moves if move not in row]:
        raise KvlabError(f"The table is incomplete. Add the next state for: {', '.join(gaps[:20])}.")
    for state, row in table.items():
        for move, target in row.items():
            if target not in table:
                hint = unknown("line for", str(target), map(str, table))
                raise KvlabError(f"The table is incomplete: {state} by {move} leads to {target}. {hint}")
    return table


def _state(text: object, where: str = "") -> State:
    if not (isinstance(text, str) and (parts := _STATE.fullmatch(text))):
        raise KvlabError(
            f"{reprlib.repr(text)}{where} is no state. Write cell|phase, as in A|0, with no space inside a name."
        )
    return State(*parts.groups())


def _move(name: object) -> str:
    if not re.fullmatch(r"\S+", str(name)):
        raise KvlabError(f"{name!r} can't name a move. Use one word.")
    return str(name)


def _require_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise KvlabError(f"The table lists {name} twice in one place. Keep one.")
        seen.add(name)
