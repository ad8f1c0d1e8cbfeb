"""What the interventions on generated conversations share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvlab.errors import KvlabError, require_count
from kvlab.interventions.attention.talks import LIST_TOKENS
from kvlab.interventions.base import Intervention
from kvlab.interventions.trial import Item, Lab, Trial
from kvlab.tasks.base import Task
from kvlab.tasks.episodes import Conversations
from kvlab.tasks.examples import Example, Question

_TURN_TOKENS = 48  # at most, in a user's turn and the template around it and its reply
_BATCH_EPISODES = 64
_MAX_PERMUTATIONS = 100_000


@dataclass(kw_only=True)
class OnEpisodes(Intervention):
    window: int | None = None  # by default one that closes about half way through the task's default turns
    permutations: int = 200  # of the probe's labels
    batch_tokens: int = 32768  # a batch of conversations holds at most about this many

    subject = "model"
    unused = ("span", "view", "roles")
    needs_questions = False
    talks_itself = True

    def restated(self, example: Example, task: Task) -> Example:
        if not isinstance(task, Conversations):
            raise KvlabError(f"{self.name} needs a conversation task: retention, complexity, persona or policy.")
        return example

    def candidates(self, question: Question) -> list[str]:
        return question.choices

    def check(self, trial: Trial) -> None:
        require_count("intervention.window", self.window_for(trial.task))
        require_count("intervention.permutations", self.permutations, least=20, most=_MAX_PERMUTATIONS)
        require_count("intervention.batch_tokens", self.batch_tokens)
        if (longest := self._longest(trial)) > trial.blueprint.tokenizer.context:
            raise KvlabError(
                f"A conversation may reach {longest} tokens, but the model's context holds "
                f"{trial.blueprint.tokenizer.context}. Lower task.turns or task.reply_tokens."
            )

    def window_for(self, task: Task) -> int:
        assert isinstance(task, Conversations)
        return task.default_window if self.window is None else self.window

    def groups(self, lab: Lab, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        size = max(1, min(_BATCH_EPISODES, self.batch_tokens // self._longest(lab.trial)))
        count = -(-len(items) // size)
        return (items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count))

    def _longest(self, trial: Trial) -> int:
        task = trial.task
        assert isinstance(task, Conversations)
        system = max(item.prompt.positions("turn1")[0] for item in trial.items)
        listing = LIST_TOKENS * len(trial.test[0].questions) * task.lists_all
        return system + task.turns * (_TURN_TOKENS + task.reply_tokens) + listing
