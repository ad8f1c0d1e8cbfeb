"""With the state in view, which line does a reader read once the operation's entries come from a donor?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from kvlab.analysis.intervals import SIGNED_RATE, ValueRange
from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.engine.architecture import Indices
from kvlab.engine.cache import PARTS
from kvlab.engine.scoring import Scores
from kvlab.errors import KvlabError, require_choice
from kvlab.interventions import wording
from kvlab.interventions.base import Intervention
from kvlab.interventions.effects import UNEDITED
from kvlab.interventions.trial import Batch, Lab, Trial
from kvlab.prompts.tokens import pair_up
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.tasks import donors
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example, Question
from kvlab.tasks.worlds import Worlds

OUTCOMES = ("no_change", "same_name", "same_line", "same_value", "donor_answer")
DONORS = ("same_values", "new_values")
METRICS = ("share", "rise", "value_less_this", "candidate_share", "effect")
_RANGES = {"rise": SIGNED_RATE, "value_less_this": ValueRange(-2, 2, is_discrete=True)}
# What else could explain a rise of `same_value`, and the donor that shows it.
_RIVALS = {"same_name": DONORS[0], "same_line": DONORS[0], "donor_answer": DONORS[1]}
_VERDICTS = {
    True: "It routes by value.",
    False: "It does not route by value: another outcome rises, and that of the value's line no further.",
    None: "How it routes is undecided.",
}


@dataclass(kw_only=True)
class Routing(Intervention):
    """Each way of following the donor predicts its own word.

    A donor's value that also stands in the recipient is both "the same value" and "the donor's answer". So there are
    two donors, one with such a value and one without, and each is the other's control.
    """

    view: str | None = "open"
    layers: Indices = None
    parts: str = "kv"

    def restated(self, example: Example, task: Task) -> Example | str:
        if not isinstance(task, Worlds):
            raise KvlabError("routing builds its own donors, so it runs on task=boxes or task=code.")
        least = donors.ROUTING_VARIABLES
        if task.num_variables < least or task.chain_length > 1 or len(task.vocabulary) < 2 * task.num_variables:
            raise KvlabError(
                f"routing needs task.num_variables={least} or more, task.chain_length=1, "
                "and twice as many values in task.vocabulary as variables."
            )
        world = task.worlds[example.unit]
        if not world.operations[0].reads:
            return "whose operation reads nothing"
        found = donors.rerouted(world, task.vocabulary, Random(f"{self.seed} {world.identity}"))
        if found is None:
            return "with no fitting donor in their split"
        words = tuple(task.spelled(found.predicted[outcome]) for outcome in OUTCOMES)
        question = replace(example.questions[list(world.state).index(found.asked)], candidates=words)
        others = {name: task.spans(getattr(found, name)) for name in DONORS}
        return replace(example, questions=(question,), other_donors=others)

    asks_every_role = True

    def candidates(self, question: Question) -> list[str]:
        return list(question.candidates)

    def check(self, trial: Trial) -> None:
        trial.blueprint.architecture.layers(self.layers)
        require_choice("choice of parts", self.parts, PARTS)
        if trial.task.views[trial.view] is not None:
            raise KvlabError(f"routing asks which line is read, but the view {trial.view} hides them. Use view=open.")
        for item in trial.items:
            for donor in item.other_donors.values():
                pair_up([item.prompt], self.own_span(trial), [donor], None)

    def measure(self, lab: Lab) -> Result:
        span = self.own_span(lab.trial)

        def work(batch: Batch) -> Iterator[Row]:
            edited = [
                batch.cache.transplant(batch.other_donor(name), span, layers=self.layers, parts=self.parts)
                for name in DONORS
            ]
            *scored, unedited = lab.lm.score_many([*edited, batch.cache], batch.queries)
            for edit, scores in zip((*DONORS, UNEDITED), (*scored, unedited), strict=True):
                conditions = {"intervention": self.name, "view": lab.trial.view, "edit": edit}
                yield from (row | conditions for row in _outcomes(batch, scores, unedited))

        rows = lab.rows(lab.trial.test, self.name, work)
        _pair_with_rivals(rows)
        metrics = summarize(rows, METRICS, ["intervention", "view", "edit", "outcome"], _RANGES)
        findings = [f"With the donor's {self.site_in_words(lab.trial, self.layers)}: {_finding(metrics)}"]
        return Result(metrics, rows, findings, {self.name: partial(figures.routing_shares, self.name)})


def _outcomes(batch: Batch, scores: Scores, unedited: Scores) -> Iterator[Row]:
    tops = batch.cache.tokenizer.token_texts(scores.top.tolist())
    effects = (scores.logprobs - unedited.logprobs).tolist()
    for index, (_, question) in enumerate(batch.asked):
        labels, given = batch.labels[index] | {"first_token": tops[index]}, scores.greedy[index].tolist()
        likeliest = int(scores.logprobs[index].argmax())
        for at, outcome in enumerate(OUTCOMES):
            row = {"outcome": outcome, "word": question.candidates[at], "share": given[at]}
            rise = float(given[at]) - bool(unedited.greedy[index, at])
            effect = {} if scores is unedited else {"rise": rise, "effect": effects[index][at]}
            yield labels | row | {"candidate_share": at == likeliest} | effect
        yield labels | {"outcome": "other", "share": not any(given)}


def by_value(metrics: Sequence[Row]) -> bool | None:
    """The value's line must gain more answers than each rival does. None is undecided."""
    unbeaten = [row for row in matching(metrics, metric="value_less_this") if wording.sign(row) <= 0]
    rises = [matching(metrics, metric="rise", edit=row["edit"], outcome=row["outcome"])[0] for row in unbeaten]
    return False if any(wording.sign(row) > 0 for row in rises) else None if unbeaten else True


def _pair_with_rivals(rows: Sequence[Row]) -> None:
    values = matching(rows, outcome="same_value", edit=DONORS[0])
    for outcome, edit in _RIVALS.items():
        for value, rival in zip(values, matching(rows, outcome=outcome, edit=edit), strict=True):
            rival["value_less_this"] = value["rise"] - rival["rise"]


def _finding(metrics: Sequence[Row]) -> str:
    def shares(edit: str) -> str:
        rows = matching(metrics, metric="share", edit=edit)
        return ", ".join(f"{row['outcome'].replace('_', ' ')} {row['value']:.2f}" for row in rows)

    return (
        f"if it holds the same values, answers are: {shares(DONORS[0])}. If it holds new ones: {shares(DONORS[1])}. "
        f"Unedited: {shares(UNEDITED)}. {_VERDICTS[by_value(metrics)]}"
    )
