"""A world of named variables, and what operations do to it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

from kvlab.tasks.examples import fingerprint

ROLES = ("read", "written", "read_written", "untouched")
_SPLIT_OF_DIGIT = ("train",) * 8 + ("val", "test")


@dataclass(frozen=True)
class Operation:
    kind: str  # swap, copy, set or increment
    source: str
    target: str
    value: str  # what `set` assigns

    @property
    def reads(self) -> set[str]:
        return {"swap": {self.source, self.target}, "set": set()}.get(self.kind, {self.source})

    @property
    def writes(self) -> set[str]:
        return {self.source, self.target} if self.kind == "swap" else {self.target}

    def updates(self, state: Mapping[str, str]) -> dict[str, str]:
        if self.kind == "swap":
            return {self.source: state[self.target], self.target: state[self.source]}
        if self.kind == "increment":
            return {self.target: str(int(state[self.source]) + 1)}
        return {self.target: self.value if self.kind == "set" else state[self.source]}


@dataclass(frozen=True)
class World:
    state: Mapping[str, str]
    operations: tuple[Operation, ...]

    @property
    def identity(self) -> str:
        """Worlds with one state are the same world, whatever the order of their lines or their operations."""
        return fingerprint(sorted(self.state.items()))

    @property
    def split(self) -> str:
        """It depends on no seed or size, so no run can test on a world that another trained on."""
        return _SPLIT_OF_DIGIT[int(self.identity, 16) % 10]

    def history(self) -> list[dict[str, str]]:
        """The state at the start, and after each operation."""
        return list(
            accumulate(self.operations, lambda state, step: state | step.updates(state), initial={**self.state})
        )

    def outcome(self) -> dict[str, str]:
        return self.history()[-1]

    def role(self, name: str) -> str:
        read = any(name in operation.reads for operation in self.operations)
        written = any(name in operation.writes for operation in self.operations)
        return "read_written" if read and written else "read" if read else "written" if written else "untouched"

    def within(self, vocabulary: Collection[str]) -> bool:
        return all(value in vocabulary for value in self.outcome().values())
