"""The records that a task yields: a context of named spans, and questions about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

from kvlab.prompts.spans import Text


def fingerprint(content: object) -> str:
    return blake2b(repr(content).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Question:
    """Answers are spelled as they follow the text, with any leading space."""

    text: str
    answer: str
    role: str = "all"
    candidates: tuple[str, ...] = ()
    donor_answer: str | None = None
    answer_prefix: str = ""  # the reply's first words, where the question is not itself the start of the reply

    @property
    def choices(self) -> list[str]:
        """The answer, and then the other candidates."""
        return list(dict.fromkeys([self.answer, *self.candidates]))


@dataclass(frozen=True)
class Example:
    name: str  # in errors and in examples.jsonl
    spans: Mapping[str, Text]
    questions: tuple[Question, ...]
    donor: Mapping[str, Text] | None = None
    group: str | None = None  # examples of one group are not independent
    other_donors: Mapping[str, Mapping[str, Text]] = field(default_factory=dict)  # by name, for controls
    steps: tuple[Question, ...] = ()  # a scratchpad's lines: each one's lead, and its state with the line end

    @property
    def unit(self) -> str:
        return self.group or fingerprint(list(self.spans.values()))

    @cached_property
    def content_hash(self) -> str:
        """Identifies the example whatever its `name`, which may hold a file name and a line number."""
        return fingerprint([self.spans, self.questions, self.donor, self.group])

    @cached_property
    def context_hashes(self) -> list[str]:
        """The hashes of its own context and, if it has a donor, of the donor's."""
        if self.donor is None:
            return [hash_context(self.spans) if self.spans else self.unit]
        return [hash_context(self.spans), hash_context(self.donor)]


def hash_context(spans: Mapping[str, Text]) -> str:
    return fingerprint("".join(map(str, spans.values())))
