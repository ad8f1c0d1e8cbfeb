"""Run a batch of episodes under several masks. They share every turn that no mask can change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvlab.analysis.metrics import Row
from kvlab.engine.conditions import Condition
from kvlab.engine.conversation import Conversation
from kvlab.engine.residual import add_residual
from kvlab.engine.trees import READ
from kvlab.interventions.attention.masks import ClosureMask
from kvlab.interventions.recovery import outcomes
from kvlab.interventions.trial import Item, Lab
from kvlab.prompts.spans import TEMPLATE
from kvlab.prompts.tokens import Tokens
from kvlab.tasks.episodes import GOAL, Conversations, Episode, script
from kvlab.tasks.retention import CUE

LIST_TOKENS = 16  # for each fact
_LOOKAHEAD_TOKENS = 2  # after an answer, they show whether its word ends


class Reply(NamedTuple):
    text: str
    start: int  # the position of its first token
    length: int


@dataclass
class Said:
    """One turn of a batch. Each list has one item for each episode."""

    turn: int
    replies: list[Reply]
    mass: Tensor  # [episodes, layers, heads]
    answers: list[list[Row]]  # to the side questions, each with the `start` of its reply
    lists: list[Reply] = field(default_factory=list)
    # At the last turn, [episodes, questions or 1, layers, hidden]: the stream at the token before each outcome.
    stream: Tensor | None = None
    ids: list[tuple[int, ...]] = field(default_factory=list)  # at the last turn, all before it

    def reach(self, row: int) -> int:
        """No token of this turn stands at this position or later."""
        ends = [reply.start + reply.length for some in (self.replies, self.lists) for reply in some[row : row + 1]]
        return max(ends + [answer["start"] + answer["longest"] for answer in self.answers[row]])


class Talks:
    def __init__(self, lab: Lab, items: Sequence[Item]) -> None:
        assert isinstance(lab.trial.task, Conversations)
        self.lab, self.lm, self.task, self.items = lab, lab.lm, lab.trial.task, items
        self.episodes = [item.example for item in items if isinstance(item.example, Episode)]
        self.prompts: Sequence[Tokens] = [item.prompt for item in items]  # they place the goal and the notes

    def under(self, masks: Sequence[ClosureMask]) -> Iterator[tuple[ClosureMask, list[Said]]]:
        talk, waiting = self.task.begin(self.lm, self.episodes), list(masks)
        trunk: list[Said] = []
        while waiting and talk.turn < self.task.turns:
            unmasked, said = self._turn(talk)
            for mask in [mask for mask in waiting if self._changes(mask, said)]:
                waiting.remove(mask)
                fork = talk.under(*mask.views(self.prompts)) if trunk else self._begin(mask)
                yield mask, trunk + list(self._to_the_end(fork))
            talk, trunk = unmasked, [*trunk, said]
        yield from ((mask, trunk) for mask in waiting)

    def before_last_turn(self, mask: ClosureMask) -> Conversation:
        talk = self._begin(mask)
        while talk.turn < self.task.turns - 1:
            talk = self.task.next_turn(talk, self.episodes)
        return talk

    def last_turn(self, talk: Conversation) -> tuple[Tensor, list[int]]:
        """The stream that a probe reads, and where each episode's earliest outcome starts."""
        if self.items[0].queries:
            starts = [min(self._starts(prompt, item)) for prompt, item in zip(talk.opened, self.items, strict=True)]
            return self._stream(talk), starts
        begun = talk.reply([each.turns[-1].text for each in self.episodes], max_new_tokens=1, residuals=self._site)
        return self._stream(begun), [reply.start for reply in _replies(begun)]

    def successes(self, talk: Conversation, layer: int = 0, shifts: Tensor | None = None) -> Tensor:
        """[episodes, questions or 1] at the last turn, with `shifts` added to the stream that the probe reads."""

        def edits(index: int) -> list[Condition]:
            return [] if shifts is None else [add_residual(self._site, shifts[:, index], layers=layer)]

        if not self.items[0].queries:
            replies = self.task.next_turn(talk, self.episodes, edits=edits(0)).replies
            return torch.tensor([[not self.task.violates(*pair)] for pair in zip(self.episodes, replies, strict=True)])
        columns = [
            next(self.lm.score_many([talk.history.under(*edits(index))], [[query] for query in queries])).greedy[:, 0]
            for index, queries in enumerate(zip(*(item.queries for item in self.items), strict=True))
        ]
        return torch.stack(columns, dim=1).cpu()

    @property
    def _site(self) -> str:
        return f"{CUE}[-1]" if self.items[0].queries else f"{TEMPLATE}.after_user{self.task.turns}[-1]"

    def _begin(self, mask: ClosureMask) -> Conversation:
        """The mask holds while the system text is written too."""
        return self.task.begin(self.lm, self.episodes, *mask.views(self.prompts))

    def _changes(self, mask: ClosureMask, said: Said) -> bool:
        return any(mask.acts_before(prompt, said.reach(row)) for row, prompt in enumerate(self.prompts))

    def _to_the_end(self, talk: Conversation) -> Iterator[Said]:
        while talk.turn < self.task.turns:
            talk, said = self._turn(talk)
            yield said

    def _turn(self, talk: Conversation) -> tuple[Conversation, Said]:
        task, is_last, asks = self.task, talk.turn == self.task.turns - 1, bool(self.items[0].queries)
        is_asked = asks and (is_last or talk.turn % task.ask_every == 0)
        answers = self._ask(talk) if is_asked else [[] for _ in self.items]
        after = task.next_turn(talk, self.episodes, watch=GOAL, residuals=[self._site] * (is_last and not asks))
        said = Said(after.turn, _replies(after), after.attention[GOAL].cpu(), answers)
        if is_last:
            heard = [each.ids[: reply.start] for each, reply in zip(after.cache.prompts, said.replies, strict=True)]
            said.stream = self._stream(talk if asks else after)
            said.ids = [each.ids for each in talk.opened] if asks else heard
        if is_last and task.lists_all:
            longest = LIST_TOKENS * len(self.items[0].questions)
            said.lists = _replies(talk.reply(script()["list_all"], max_new_tokens=longest))
        return after, said

    def _ask(self, talk: Conversation) -> list[list[Row]]:
        scores = next(self.lm.score_many([talk.history], [item.queries for item in self.items]))
        found = outcomes(self.lab, scores, [question for item in self.items for question in item.questions])
        return [
            [
                next(found) | {"start": start, "longest": max(map(len, query.candidates)) + _LOOKAHEAD_TOKENS}
                for start, query in zip(self._starts(prompt, item), item.queries, strict=True)
            ]
            for prompt, item in zip(talk.opened, self.items, strict=True)
        ]

    def _starts(self, opened: Tokens, item: Item) -> list[int]:
        return [len(self.lm.blueprint.tokenizer.append(opened, query.text, READ)[0]) for query in item.queries]

    def _stream(self, talk: Conversation) -> Tensor:
        observed = [talk.cache.observed]
        if self.items[0].queries:
            texts = zip(*([query.text for query in item.queries] for item in self.items), strict=True)
            observed = [self.lm.read(talk.history, list(each), residuals=self._site) for each in texts]
        states = [each.residuals[self._site][:, :, 0] for each in observed if each is not None]
        return torch.stack(states, dim=1).to("cpu", self.lm.dtype)


def _replies(talk: Conversation) -> list[Reply]:
    rows = zip(talk.replies, talk.cache.prompts, talk.reply_positions.positions, strict=True)
    return [Reply(text, len(prompt) - len(positions), len(positions)) for text, prompt, positions in rows]
