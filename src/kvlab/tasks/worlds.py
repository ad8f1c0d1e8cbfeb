"""Draw worlds and put them into words: what `boxes` and `code` share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from string import Formatter
from typing import Any, ClassVar

from kvlab.errors import MAX_STEPS, KvlabError, require_choice, require_count
from kvlab.prompts.spans import Text
from kvlab.tasks import donors
from kvlab.tasks.base import Task, checked_sizes
from kvlab.tasks.examples import Example, Question
from kvlab.tasks.simulation import ROLES, Operation, World

FILLER = "filler"
_PATIENCE = 5000  # draws in a row that may fail before the worlds count as used up
_DONORS = {"disjoint": donors.disjoint, "permuted": donors.permuted, "reordered": donors.reordered}


class Worlds(Task):
    """Each example has the spans `state` (`state.line1`, ...) and `op`, and a question about every variable."""

    has_steps = True
    is_randomly_ordered = True
    question_in_reply = True
    donor_advice = "add to task.vocabulary, use task.donor=permuted, or skip it with interventions.payload=null"

    NAMES: ClassVar[Sequence[str]]
    VOCABULARY: ClassVar[Sequence[str]]
    OPERATIONS: ClassVar[Sequence[str]]
    FORMATS: ClassVar[Mapping[str, str]]  # state, empty, question, answer, and one for each kind of operation

    def __init__(
        self,
        *,
        train_size: int = 4096,
        val_size: int = 32,
        test_size: int = 256,
        num_variables: int = 3,
        chain_length: int = 1,
        operations: Sequence[str] | None = None,
        names: Sequence[str] | None = None,
        vocabulary: Sequence[str | int] | None = None,
        formats: Mapping[str, str] | None = None,
        train_roles: Sequence[str] = ROLES[:3],
        untouched_per_world: int | None = None,
        donor: str = "disjoint",
        filler: str = "",
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.sizes = checked_sizes(train_size, val_size, test_size)
        self.num_variables, self.chain_length = num_variables, chain_length
        self.operations = _words("operations", self.OPERATIONS if operations is None else operations)
        self.names = _words("names", self.NAMES if names is None else names)
        self.vocabulary = _words("vocabulary", self.VOCABULARY if vocabulary is None else vocabulary)
        self.formats = {**self.FORMATS, **(formats or {})}
        self.train_roles = _words("train_roles", train_roles)
        self.untouched_per_world, self.donor, self.filler = untouched_per_world, donor, str(filler or "")
        self.worlds: dict[str, World] = {}  # of the examples made so far, by their unit
        self._check()
        self.candidates = tuple(map(self.spelled, self.vocabulary))

    @property
    def views(self) -> dict[str, list[str] | None]:
        views = super().views
        return views | {"filler_only": [*self.lead_spans, FILLER]} if self.filler else views

    def make_examples(self, split: str) -> list[Example]:
        random = Random(f"{self.seed} {split}")
        examples: dict[str, Example] = {}
        failures = 0
        while len(examples) < self.sizes[split]:
            world = self._draw(random)
            is_new = world.split == split and world.identity not in examples and world.within(self.vocabulary)
            if is_new and (example := self._split_example(f"{split} world {len(examples)}", world)):
                examples[world.identity], self.worlds[world.identity], failures = example, world, 0
            elif (failures := failures + 1) == _PATIENCE:
                raise KvlabError(
                    f"These names and values give only about {len(examples)} {split} worlds. "
                    f"Lower task.{split}_size, or add to task.names or task.vocabulary."
                )
        return list(examples.values())

    def example(self, name: str, world: World, donor: World | None = None) -> Example:
        def answers(source: World) -> dict[str, str]:
            return {variable: self.spelled(value) for variable, value in source.outcome().items()}

        # A reordered donor's own answers are the recipient's. What it can lend is where to look.
        followed = donors.read_by_line(world, donor) if donor and self.donor == "reordered" else donor
        own, theirs = answers(world), answers(followed) if followed else {}
        questions = tuple(
            Question(
                self.formats["question"].format(name=each),
                own[each],
                world.role(each),
                self.candidates,
                theirs.get(each),
            )
            for each in world.state
        )
        steps = tuple(
            Question(f"After step {number}:", ",".join(f" {each} = {value}" for each, value in state.items()) + "\n")
            for number, state in enumerate(world.history()[1:], 1)
        )
        given = self.spans(donor) if donor else None
        return Example(name, self.spans(world), questions, given, world.identity, steps=steps)

    def spelled(self, value: str) -> str:
        return self.formats["answer"].format(value=value)

    def spans(self, world: World, line: str = "state") -> dict[str, Text]:
        state = {
            f"line{number}": self._line(line, name=name, value=value)
            for number, (name, value) in enumerate(world.state.items(), 1)
        }
        steps = {
            f"step{number}": self._line(step.kind, **vars(step)) for number, step in enumerate(world.operations, 1)
        }
        spans: dict[str, Text] = {"state": state, "op": steps if len(steps) > 1 else steps["step1"]}
        return spans | {FILLER: f"{self.filler}\n"} if self.filler else spans

    def emptied(self, example: Example) -> Mapping[str, Text]:
        return self.spans(self.worlds[example.unit], line="empty")

    def floor(self, questions: Sequence[Question], view: str) -> float:
        """With nothing to see, a reader guesses from the vocabulary. Any later token knows which values occur."""
        return 1 / (len(self.vocabulary) if view == "blocked" else self.num_variables)

    def _line(self, kind: str, /, **fields: str) -> list[Text]:
        parts: list[Text] = []
        for literal, field, _, _ in Formatter().parse(self.formats[kind] + "\n"):
            parts += [literal, {field: fields[field]}] if field else [literal]
        return parts

    def _draw(self, random: Random) -> World:
        names, values = (random.sample(pool, self.num_variables) for pool in (self.names, self.vocabulary))
        unused = [value for value in self.vocabulary if value not in values] or values
        operations = []
        for _ in range(self.chain_length):
            source, target = random.sample(names, 2)
            operations.append(Operation(random.choice(self.operations), source, target, random.choice(unused)))
        return World(dict(zip(names, values, strict=True)), tuple(operations))

    def _split_example(self, name: str, world: World) -> Example | None:
        random = Random(f"{self.seed} {world.identity}")
        if world.split != "train":
            donor = _DONORS[self.donor](world, self.vocabulary, random)
            # Few orders of three values lie in one split, so such worlds are drawn until they have a donor.
            return self.example(name, world, donor) if donor or self.donor != "permuted" else None
        example = self.example(name, world)
        untouched = [question for question in example.questions if question.role == "untouched"]
        dropped = random.sample(untouched, len(untouched))[self.untouched_per_world or len(untouched) :]
        return replace(example, questions=tuple(each for each in example.questions if each not in dropped))

    def _check(self) -> None:
        require_count("task.chain_length", self.chain_length, most=MAX_STEPS)
        require_count("task.num_variables", self.num_variables, least=2)
        require_choice("kind of donor", self.donor, _DONORS)
        if self.untouched_per_world is not None:
            require_count("task.untouched_per_world", self.untouched_per_world)
        if self.num_variables > min(len(self.names), len(self.vocabulary)):
            raise KvlabError(f"{self.num_variables} variables need as many task.names and values in task.vocabulary.")
        fields = {"state": ["name", "value"], "empty": ["name"], "question": ["name"], "answer": ["value"]}
        for kind in self.operations:
            require_choice("operation", kind, [kind for kind in self.FORMATS if kind not in fields])
        for role in self.train_roles or ():
            require_choice("role", role, ROLES)
        for kind, template in self.formats.items():
            require_choice("format", kind, self.FORMATS)
            for _, field, _, _ in Formatter().parse(template):
                if field is not None:
                    require_choice(
                        f"field of the {kind} format", field, fields.get(kind, ["source", "target", "value"])
                    )
        if "increment" in self.operations and not all(value.isdecimal() for value in self.vocabulary):
            raise KvlabError("The operation increment needs whole numbers in task.vocabulary.")


def _words(setting: str, given: Sequence[str | int]) -> list[str]:
    words = [str(word) for word in given] if isinstance(given, Sequence) and not isinstance(given, str) else []
    if not words or len(set(words)) < len(words):
        raise KvlabError(f"task.{setting} must be a list such as [a,b], with no repeats; not {given!r}.")
    return words
