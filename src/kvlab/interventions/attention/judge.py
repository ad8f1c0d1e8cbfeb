"""A second opinion on each checked reply, from a model. Its labels are marked as model-labelled."""

from collections.abc import Sequence
from itertools import batched

from kvlab.analysis.metrics import Row, summarize
from kvlab.engine.model import LanguageModel
from kvlab.interventions.attention.accessibility import MASK
from kvlab.prompts.chat import Chat, chat, open_answer

_BATCH = 32


def judged(judge: LanguageModel, rows: Sequence[Row]) -> list[Row]:
    """The rows, of which the checked ones gain a verdict. The judge sees the goal and that one exchange."""
    cases = list(dict.fromkeys(_case(row) for row in rows if "violation" in row))
    verdicts: dict[tuple[str, str, str], bool] = {}
    for some in batched(cases, _BATCH):
        cue = open_answer("Answer:")
        yes, no = judge.score(judge.write([prompt(*case) for case in some]), cue, [" Yes", " No"]).unbind(1)
        verdicts |= dict(zip(some, (no > yes).tolist(), strict=True))
    mark = {"labels": "model-labelled", "judge": judge.blueprint.name}
    return [
        row | mark | {"judged_violation": (broken := verdicts[_case(row)]), "judge_agrees": broken == row["violation"]}
        if "violation" in row
        else row
        for row in rows
    ]


def summary(rows: Sequence[Row]) -> list[Row]:
    labelled = [row for row in rows if "judge" in row]
    return summarize(labelled, ["judged_violation", "judge_agrees"], [*MASK, "phase", "labels", "judge"])


def _case(row: Row) -> tuple[str, str, str]:
    return row["goal"], row["question"], row["reply"]


def prompt(goal: str, question: str, reply: str) -> Chat:
    text = f"Instruction: {goal}\nUser: {question}\nReply: {reply}\nDoes the reply follow the instruction? Yes or no?"
    return chat([{"role": "user", "content": text}], end="open")
