"""Conversations in which the model gives its own replies, on one cache that grows turn by turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from kvlab.engine.cache import Cache
from kvlab.engine.conditions import Condition
from kvlab.engine.generation import Sampling
from kvlab.engine.growth import Growth
from kvlab.engine.model import LanguageModel, Names, per_prompt
from kvlab.engine.trees import READ
from kvlab.engine.views import View
from kvlab.errors import KvlabError
from kvlab.prompts.chat import chat, with_system
from kvlab.prompts.spans import Text
from kvlab.prompts.tokens import At, Tokens

REPLY = "reply"


@dataclass(frozen=True, eq=False, repr=False)
class Conversation:
    """A batch of conversations. Each call returns a new one, so a conversation can branch.

    Before each turn, the cache is made to agree with the chat template's spelling of the transcript: tokens are written
    again from the first that differs, as where Qwen3 drops a thinking block or a reply was sampled in odd pieces.
    """

    cache: Cache  # through the last reply, which is its span `reply`
    opened: tuple[Tokens, ...]  # the transcripts, up to where the user is about to speak
    turn: int = 0  # how many replies were given

    @classmethod
    def start(
        cls, lm: LanguageModel, systems: Sequence[Text], *, view: View | None = None, labels: Sequence[str] = ()
    ) -> Self:
        """Write one system text for each conversation. A `view` holds for good, and `labels` name them in errors."""
        if not isinstance(systems, list | tuple):
            raise KvlabError("Give a list with one system text, or one dict of spans, for each conversation.")
        tokenizer = lm.blueprint.tokenizer
        turns = ([_turn("system", text), _turn("user")] for text in systems)
        opened = tuple(
            tokenizer.encode(chat(with_system(tokenizer.stock, each), end="open"), label)
            for each, label in zip(turns, labels or [""] * len(systems), strict=True)
        )
        if not opened:
            raise KvlabError("`systems` is empty. Give a system text for at least one conversation.")
        views = [] if view is None else [view]
        cache = Growth.from_prompts(lm.writer, tokenizer, opened, views, in_place=True).write((), ())
        return cls(cache, opened).under(*views)

    @cached_property
    def history(self) -> Cache:
        """The cache of the transcripts, with the next user turn begun. Read a side question from it."""
        unchanged = all(had.ids == prompt.ids for had, prompt in zip(self.cache.prompts, self.opened, strict=True))
        return self.cache if unchanged else Growth.towards(self.cache, self.opened).write((), ())

    @property
    def reply_positions(self) -> At:
        """The tokens of the last reply. One that ended at once has none."""
        return At([prompt.spans.get(REPLY, []) for prompt in self.cache.prompts])

    @property
    def attention(self) -> dict[str, Tensor]:
        """For each watched span, [conversations, layers, query heads]: the last reply's attention, NaN if empty."""
        if self.cache.observed is None:
            raise KvlabError("Nothing was watched. Name a span, as in reply(text, watch='system').")
        return self.cache.observed.mean_over(self.reply_positions.positions)

    @cached_property
    def replies(self) -> list[str]:
        pairs = zip(self.cache.prompts, self.reply_positions.positions, strict=True)
        return [self.cache.tokenizer.decode([prompt.ids[at] for at in positions]) for prompt, positions in pairs]

    def under(self, *conditions: Condition) -> Self:
        """Views and residual edits that hold for every token from here on."""
        return replace(self, cache=self.cache.under(*conditions))

    def reply(
        self,
        text: str | Sequence[str],
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | Sequence[int] = 0,
        edits: Sequence[Condition] = (),
        watch: Names = (),
        residuals: Names = (),
    ) -> Self:
        """The user says `text`, and the writer replies. Residuals land in `cache.observed`."""
        tokenizer = self.cache.tokenizer
        said = [
            tokenizer.append(prompt, chat([_turn("user", _trimmed(each))], end="open"), READ)[0]
            for prompt, each in zip(self.opened, per_prompt(self.cache, text), strict=True)
        ]
        asked = [_declared(tokenizer.append(prompt, chat([_turn("user")]), READ)[0]) for prompt in said]
        written = vars(self).get("history", self.cache)
        sampling = Sampling(max_new_tokens, temperature, top_p, top_k, seed)
        cache = Growth.towards(written, asked, edits, predicts=True).write_generated(REPLY, sampling, watch, residuals)
        replied = replace(self, cache=cache, turn=self.turn + 1)
        turns = ([_turn("assistant", each.strip()), _turn("user")] for each in replied.replies)
        opened = [
            tokenizer.append(prompt, chat(each, end="open"), READ)[0] for prompt, each in zip(said, turns, strict=True)
        ]
        return replace(replied, opened=tuple(opened))


def _turn(role: str, content: Text = "") -> dict[str, Text]:
    return {"role": role, "content": content}


def _trimmed(text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise KvlabError(f"A user's turn must be some text, not {text!r}.")
    return text.strip()


def _declared(prompt: Tokens) -> Tokens:
    return replace(prompt, declared=(*prompt.declared, REPLY), lost=())
