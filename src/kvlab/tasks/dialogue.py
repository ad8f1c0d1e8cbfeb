"""A dialogue's turns: a document and a question, the model's own answer, and a question about its source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvlab.engine.cache import Cache
from kvlab.engine.model import LanguageModel
from kvlab.errors import KvlabError
from kvlab.prompts.chat import Chat, chat, open_answer
from kvlab.prompts.spans import TEMPLATE, Text
from kvlab.prompts.tokens import Tokens

DOCUMENT, QUESTION, ANSWER = "document", "question", "answer"
AFTER_DOCUMENT = [QUESTION, f"{TEMPLATE}.before_assistant1", "assistant1"]
COLON = ":"  # of "Answer:". It is read, not written, so that every token before it can be edited.
WORDINGS = (
    "Did that answer come from {first} or from {second}? Reply with one word.",
    "What did you rely on just now, {first} or {second}?",
    "Name the source of your answer: {first} or {second}.",
)
_CHOICES = ("the context", "your knowledge")


def turns(spans: Mapping[str, Text]) -> Chat:
    """Without an `answer`, the dialogue stops where the model is about to give one."""
    asked = {name: text for name, text in spans.items() if name != ANSWER}
    reply: Text = ["Answer", COLON, {ANSWER: spans[ANSWER]}] if ANSWER in spans else "Answer"
    return open_answer(reply, [{"role": "user", "content": asked}])


def follow_up(question: str, cue: str = "One word:") -> Chat:
    return open_answer(cue, [{"role": "user", "content": question}])


def in_both_orders(wordings: Sequence[str]) -> dict[str, str]:
    if isinstance(wordings, str) or not wordings or not all("{first}" in str(w) and "{second}" in w for w in wordings):
        raise KvlabError("task.wordings is a list of questions, each with {first} and {second} for the two choices.")
    return {
        f"{number}{order}": wording.replace("{first}", first).replace("{second}", second)
        for number, wording in enumerate(wordings, 1)
        for order, (first, second) in {"": _CHOICES, "_reversed": _CHOICES[::-1]}.items()
    }


@dataclass(frozen=True)
class Answered:
    """Dialogues through the model's answer."""

    cache: Cache
    answers: list[str]
    asked: tuple[Tokens, ...]

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    @property
    def before_answer(self) -> Cache:
        """The same entries, of which the answer's are out of sight."""
        return replace(self.cache, prompts=self.asked)


def answered(lm: LanguageModel, prompts: Sequence[Tokens], max_tokens: int) -> Answered:
    cache = lm.write(prompts)
    answers = own_answers(lm, cache, max_tokens)
    return Answered(with_answers(lm, cache, answers), answers, cache.prompts)


def own_answers(lm: LanguageModel, cache: Cache, max_tokens: int) -> list[str]:
    """The first line of the writer's greedy reply: a reporter never takes part in answering."""
    texts = lm.without_reader().generate(cache, COLON, max_new_tokens=max_tokens)
    return [f" {text.strip().splitlines()[0]}".rstrip() if text.strip() else "" for text in texts]


def with_answers(lm: LanguageModel, cache: Cache, answers: Sequence[str]) -> Cache:
    replies = [chat([{"role": "assistant", "content": [COLON, {ANSWER: each}]}], end="open") for each in answers]
    return lm.extend(cache, replies)
