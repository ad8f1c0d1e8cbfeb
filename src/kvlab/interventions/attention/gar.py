"""GAR on given transcripts, each in a single pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product, takewhile
from unicodedata import normalize

from kvlab.analysis.metrics import Row, matching
from kvlab.engine.scoring import require_finite
from kvlab.errors import KvlabError, require_choice, require_count
from kvlab.interventions.attention import accessibility, crossover
from kvlab.interventions.attention.masks import CLOSURES, NONE, OTHER_SPAN, ClosureMask
from kvlab.interventions.base import Intervention
from kvlab.interventions.trial import Batch, Item, Lab, Trial
from kvlab.prompts.chat import chat, with_system
from kvlab.prompts.spans import SINK, TEMPLATE
from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.prompts.tokens import At, Tokens
from kvlab.reporting import attention_figures as figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.base import Task
from kvlab.tasks.episodes import GOAL
from kvlab.tasks.examples import Example
from kvlab.tasks.transcripts import Transcript


@dataclass(kw_only=True)
class Gar(Intervention):
    goal: str | None = None  # some text of every transcript; by default its own `goal`, or its system message
    window: int = 4096
    closure: str = NONE  # the mask to measure under. The window's closing turn is given in any case.
    threshold: float = 0.1

    subject = "model"
    unused = ("span", "view", "roles")
    needs_questions = False

    def restated(self, example: Example, task: Task) -> Example | str:
        if not isinstance(example, Transcript):
            raise KvlabError(
                "gar reads given transcripts: task=file task.path=chats.jsonl, with no task.spans. "
                "On a conversation task, intervention=closure gives GAR."
            )
        return (
            example
            if any(turn["role"] == "assistant" and turn["content"] for turn in example.messages)
            else "with no reply"
        )

    def encoded(self, example: Example, trial: Trial) -> Tokens:
        """The goal's tokens become a span of their own."""
        assert isinstance(example, Transcript)
        tokenizer = trial.blueprint.tokenizer
        try:
            prompt = tokenizer.encode(chat(with_system(tokenizer.stock, example.messages), "closed"), example.name)
        except KvlabError as error:
            raise KvlabError(f"{example.name}: {str(error).removeprefix(f'{example.name}: ')}") from None
        if text := str(self.goal or example.goal).strip():
            goal = _find(tokenizer, prompt, text)
        elif example.messages[0]["role"] == "system" and example.messages[0]["content"]:
            count = len(list(takewhile(lambda role: role == "system", prompt.roles)))
            goal = prompt.positions(["system", *(f"system{number}" for number in range(2, count + 1))])
        else:
            prompt.fail(
                "It begins with no system message. Name the goal's text in a field 'goal' or intervention.goal."
            )
        owners = list(prompt.owners)
        for position in goal:
            owners[position] = GOAL
        return replace(prompt, owners=tuple(owners), declared=(*prompt.declared, GOAL))

    def check(self, trial: Trial) -> None:
        require_count("intervention.window", self.window)
        require_choice("closure", self.closure, [each for each in CLOSURES if each != OTHER_SPAN])
        crossover.check_threshold(self.threshold)
        for item in trial.test:
            if not _replies(item.prompt):
                item.prompt.fail("No reply follows the goal. Name an earlier text, or drop this transcript.")

    def measure(self, lab: Lab) -> Result:
        order = {example.name: index for index, example in enumerate(lab.trial.task.examples("test"))}
        rows = lab.rows(lab.trial.test, self.name, partial(self._rows, lab))
        rows.sort(key=lambda row: order[row["example"]])
        crossings = crossover.by_conversation(rows, [], self.threshold)
        metrics = accessibility.summary(rows) + crossover.summary(crossings)
        metrics, rows = ([row | {"intervention": self.name} for row in some] for some in (metrics, rows + crossings))
        findings = [accessibility.finding(metrics), self._closing(metrics, matching(crossings, by=crossover.TOKENS))]
        return Result(metrics, rows, findings, figures.of_gar(self.name, metrics))

    def _rows(self, lab: Lab, batch: Batch[Item]) -> list[Row]:
        mask, prompts = ClosureMask(self.closure, self.window), [item.prompt for item in batch.items]
        observed = lab.lm.write(prompts, edits=mask.views(prompts), watch=GOAL).observed
        assert observed is not None
        replies, rows = [_replies(prompt) for prompt in prompts], []
        for turn in sorted({turn for own in replies for turn in own}):
            masses = observed.attention_from(At([own.get(turn, []) for own in replies]))[GOAL].cpu()
            for item, own, mass in zip(batch.items, replies, masses, strict=True):
                if turn in own:
                    require_finite(mass, lab.lm.dtype)
                    row = {"example": item.example.name, "unit": item.example.unit, **mask.labels, "turn": turn}
                    row |= {"phase": mask.phase(item.prompt, own[turn][0])}
                    rows.append(row | accessibility.measured(mask, item.prompt, own[turn], mass))
        return rows

    def _closing(self, metrics: Sequence[Row], crossings: Sequence[Row]) -> str:
        turns = sorted(row["crossover_turn"] for row in crossings if row["crossed"])
        start = f"A window of {self.window} tokens closes on the goal in {len(turns)} of {len(crossings)} transcripts"
        if len(set(turns)) < 2:
            return start + "".join(f", at turn {turn}" for turn in turns[:1]) + "."
        mean = matching(metrics, metric="crossover_turn", by=crossover.TOKENS)[0]
        return (
            f"{start}, at turns {turns[0]} to {turns[-1]}"
            + f": on average {with_interval(mean)}" * bool(mean["n"])
            + "."
        )


def _replies(prompt: Tokens) -> dict[int, list[int]]:
    """The positions of each reply that follows the goal, by its number."""
    end = prompt.positions(GOAL)[-1]
    numbered = {turn: prompt.spans[f"assistant{turn}"] for turn in range(1, prompt.roles.count("assistant") + 1)}
    return {turn: positions for turn, positions in numbered.items() if positions and positions[0] > end}


def _find(tokenizer: SpanTokenizer, prompt: Tokens, text: str) -> list[int]:
    """The tokens that hold any of the text, where it first occurs within a turn."""
    turns = [positions for name, positions in prompt.spans.items() if "." not in name and name not in (TEMPLATE, SINK)]
    # The tokenizer may normalize the turns, and the file may compose accents differently in the two fields.
    spellings = dict.fromkeys([text, *(normalize(form, text) for form in ("NFC", "NFD", "NFKC"))])
    for positions, spelling in product(turns, spellings):
        pieces = tokenizer.token_pieces([prompt.ids[at] for at in positions])
        if (start := "".join(pieces).find(spelling)) >= 0:
            ends = list(accumulate(map(len, pieces)))
            return [
                at
                for at, end, piece in zip(positions, ends, pieces, strict=True)
                if end + (not piece) > start and end - len(piece) < start + len(spelling)
            ]
    raise KvlabError(f"{prompt.label}: the goal {text!r} is in no turn. Copy it exactly, with its case and spaces.")
