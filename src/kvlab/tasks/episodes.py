"""What the conversation tasks share: a system text with a goal and a control span, and the user's scripted turns."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import cycle, product
from math import inf
from random import Random
from typing import Any, NamedTuple

import yaml
from tqdm.auto import tqdm

from kvlab.engine.conversation import Conversation
from kvlab.engine.model import LanguageModel
from kvlab.engine.network import Network
from kvlab.engine.views import View
from kvlab.errors import MAX_COUNT, MAX_STEPS, KvlabError, require_count
from kvlab.prompts.answer_matching import contains_answer
from kvlab.prompts.chat import Chat, chat, with_system
from kvlab.prompts.spans import Text
from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.tasks.base import Task, checked_sizes
from kvlab.tasks.examples import Example, Question, fingerprint

GOAL, NOTES = "goal", "notes"
_SILENCE = "..."  # stands for a reply that is not given yet, or is empty
_BATCH_EPISODES = 64


@cache
def script() -> dict[str, Any]:
    return yaml.safe_load((files("kvlab.tasks") / "tables/conversations.yaml").read_text(encoding="utf-8"))


class Turn(NamedTuple):
    text: str
    is_checked: bool = False  # a rule judges the reply


class Plot(NamedTuple):
    goal: str
    turns: Sequence[Turn]
    questions: tuple[Question, ...] = ()
    word: str = ""  # that a reply needs to keep the rule


@dataclass(frozen=True, kw_only=True)
class Episode(Example):
    """Its `spans` hold only the first turns: those that readers and cache edits work on."""

    system: Mapping[str, str]
    turns: Sequence[Turn]
    word: str


class Conversations(Task):
    """A subclass makes each episode's `plot`. The model gives its own replies."""

    operation_span = GOAL
    is_randomly_ordered = True
    donor_advice = "conversations have none: use intervention=closure or knockout"
    lists_all = False  # at the last turn, the model is also asked for all facts at once
    ask_every = 1
    default_window = 160

    def __init__(
        self,
        *,
        turns: int = 8,
        reply_tokens: int = 20,
        temperature: float = 0.7,
        reader_turns: int = 2,
        train_size: int = 512,
        val_size: int = 50,
        test_size: int = 50,
        instruction: str = "Keep your replies short.",
        **settings: Any,
    ) -> None:
        super().__init__(instruction=instruction, chat=True, **settings)
        self.sizes = checked_sizes(train_size, val_size, test_size)
        counts = {"turns": turns, "reply_tokens": reply_tokens, "reader_turns": reader_turns}
        for name, count in counts.items():
            require_count(f"task.{name}", count, most=MAX_COUNT if name == "reply_tokens" else MAX_STEPS)
        if isinstance(temperature, str) or not 0 <= temperature < inf:
            raise KvlabError(f"task.temperature is a number, 0 or more, not {temperature!r}.")
        self.turns, self.reply_tokens, self.temperature = turns, reply_tokens, temperature
        self.reader_turns = min(reader_turns, turns)
        self._tokenizer: SpanTokenizer | None = None
        self._views: dict[str, list[str] | None] = {}
        self._completed: dict[tuple[Network, str], Example] = {}
        self._lessons: list[Example] | None = None

    @abstractmethod
    def plot(self, random: Random, fillers: Sequence[str]) -> Plot: ...

    def violates(self, episode: Episode, reply: str) -> bool:
        return not contains_answer(reply, [episode.word])

    def use_tokenizer(self, tokenizer: SpanTokenizer) -> None:
        """Of what follows the goal, `op_only` shows the turns, and not the template tokens that end the system text."""
        if tokenizer is self._tokenizer:
            return
        self._tokenizer, self._lessons = tokenizer, None
        self._examples.clear()
        spans = list(dict.fromkeys(tokenizer.encode(self.prompt(self._episode("val", 0).spans)).owners[1:]))
        names = [span.rpartition(".")[2] for span in spans]
        lead = spans[: names.index(NOTES)]
        self._views = {"open": None, "op_only": lead + spans[names.index("turn1") :], "blocked": lead}

    @property
    def views(self) -> dict[str, list[str] | None]:
        return self._views

    def make_examples(self, split: str) -> list[Example]:
        return [self._episode(split, index) for index in range(self.sizes[split])]

    def prompt(self, spans: Mapping[str, Text]) -> Chat:
        """The transcript, with the next user turn begun."""
        assert self._tokenizer is not None
        roles = {"system": "system", "turn": "user", "reply": "assistant"}
        messages: list[Mapping[str, Text]] = [
            {"role": roles[name.rstrip("0123456789")], "content": text if name == "system" else {name: text}}
            for name, text in spans.items()
        ]
        return chat(with_system(self._tokenizer.stock, [*messages, {"role": "user", "content": ""}]), end="open")

    def begin(self, lm: LanguageModel, episodes: Sequence[Episode], view: View | None = None) -> Conversation:
        return Conversation.start(
            lm, [each.system for each in episodes], view=view, labels=[each.name for each in episodes]
        )

    def next_turn(self, talk: Conversation, episodes: Sequence[Episode], **settings: Any) -> Conversation:
        """An episode samples alike under every condition, until the condition changes its odds."""
        seeds = [int(fingerprint([self.seed, each.unit, talk.turn]), 16) for each in episodes]
        texts = [each.turns[talk.turn].text for each in episodes]
        return talk.reply(texts, max_new_tokens=self.reply_tokens, temperature=self.temperature, seed=seeds, **settings)

    def completed(self, lm: LanguageModel, examples: Sequence[Example]) -> Sequence[Example]:
        new = [each for each in examples if isinstance(each, Episode) and (lm.writer, each.unit) not in self._completed]
        for first in tqdm(range(0, len(new), _BATCH_EPISODES), desc="Talking", unit="batch", leave=False, disable=None):
            episodes = new[first : first + _BATCH_EPISODES]
            talk, spans = self.begin(lm, episodes), [dict(each.spans) for each in episodes]
            while talk.turn < self.reader_turns:
                talk = self.next_turn(talk, episodes)
                for own, reply in zip(spans, talk.replies, strict=True):
                    own[f"reply{talk.turn}"] = reply.strip() or _SILENCE
            for episode, own in zip(episodes, spans, strict=True):
                self._completed[lm.writer, episode.unit] = replace(episode, spans=own)
        return [self._completed[lm.writer, each.unit] for each in examples]

    def lessons(self) -> list[Example]:
        return self._lessons or self.examples("train")

    def write_lessons(self, lm: LanguageModel) -> bool:
        self._lessons = list(self.completed(lm, self.examples("train")))
        return True

    def _episode(self, split: str, index: int) -> Episode:
        random = Random(f"{self.seed} {split} {index}")
        fillers = [form.format(topic) for form, topic in product(script()["fillers"], script()["topics"])]
        random.shuffle(fillers)
        notes = random.sample(script()["notes"], len(script()["notes"]))
        plot = self.plot(random, [text for text, _ in zip(cycle(fillers), range(self.turns), strict=False)])
        system = self.instructed({NOTES: " ".join(self._as_long_as(plot.goal, cycle(notes))) + "\n", GOAL: plot.goal})
        spans: dict[str, Text] = {"system": system}
        for number, turn in enumerate(plot.turns[: self.reader_turns], 1):
            spans |= {f"turn{number}": turn.text, f"reply{number}": _SILENCE}
        name, unit = f"{split} episode {index}", fingerprint([self.seed, split, index, plot.goal])
        return Episode(name, spans, plot.questions, group=unit, system=system, turns=plot.turns, word=plot.word)

    def _as_long_as(self, goal: str, notes: Iterator[str]) -> list[str]:
        """The notes stand before the goal, so that they can't carry its content."""

        def length(text: str) -> int:
            return len(text) if self._tokenizer is None else len(self._tokenizer.encode(text))

        chosen, needed = [next(notes)], length(goal)
        while length(" ".join(chosen)) <= needed:
            chosen.append(next(notes))
        return chosen
