"""What can a reader recover under each of the task's views?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.engine.scoring import Scores
from kvlab.errors import require_choice
from kvlab.interventions.base import Intervention
from kvlab.interventions.floors import VisibleText
from kvlab.interventions.trial import Batch, Item, Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.examples import Question

METRICS = ("accuracy", "candidate_accuracy", "logit_diff")
CONDITIONS = ("view", "role", "answer_in_view")


@dataclass(kw_only=True)
class Recovery(Intervention):
    """Beside the accuracy go the accuracy among the candidates and the answer's lead over the best other one."""

    views: Sequence[str] | None = None  # by default all

    asks_every_role = True

    def candidates(self, question: Question) -> list[str]:
        return question.choices

    def check(self, trial: Trial) -> None:
        for view in self.views or ():
            require_choice("view", view, trial.task.views)

    def measure(self, lab: Lab) -> Result:
        views = list(self.views or ([self.view] if self.view else lab.trial.task.views))
        rows = self.answers(lab, views)
        metrics = summarize(rows, METRICS, CONDITIONS)
        trained = [] if lab.trial.view == "open" else [lab.trial.view]
        headline = next(view for view in (*trained, "op_only", *views) if view in views)
        return Result(metrics, rows, [finding(metrics, headline)], {self.name: figures.accuracy_by_view})

    def answers(self, lab: Lab, views: Sequence[str]) -> list[Row]:
        """One row for each test question and view."""
        trial = lab.trial
        texts = {view: VisibleText(trial, view) for view in views}
        groups: dict[tuple[str, str, bool], list[tuple[Item, Question]]] = {}
        for view, text in texts.items():
            for item in trial.test:
                for question in item.questions:
                    key = view, question.role, text.reveals_answer(item, question)
                    groups.setdefault(key, []).append((item, question))
        floors = {key: texts[key[0]].compute_floor(asked) for key, asked in groups.items()}

        def work(batch: Batch) -> Iterator[Row]:
            scored = lab.lm.score_many([batch.cache.under(*trial.viewed(view)) for view in views], batch.queries)
            for view, scores in zip(views, scored, strict=True):
                answers = outcomes(lab, scores, [question for _, question in batch.asked])
                for labels, (item, question), answer in zip(batch.labels, batch.asked, answers, strict=True):
                    is_in_view = texts[view].reveals_answer(item, question)
                    row = labels | {"view": view} | answer | {"floor": floors[view, question.role, is_in_view]}
                    yield row | {"answer_in_view": True} if is_in_view else row

        rows = lab.rows(trial.test, self.name, work)
        return sorted(rows, key=lambda row: (views.index(row["view"]), row["role"], "answer_in_view" in row))


def outcomes(lab: Lab, scores: Scores, questions: Sequence[Question]) -> Iterator[Row]:
    tops = lab.trial.blueprint.tokenizer.token_texts(scores.top.tolist())
    columns = zip(questions, tops, scores.greedy[:, 0].tolist(), scores.logprobs.tolist(), strict=True)
    for question, top, greedy, logprobs in columns:
        own, *rivals = logprobs[: len(question.choices)]
        yield {
            "first_token": top,
            "accuracy": greedy,
            "candidate_accuracy": own > max(rivals) if rivals else None,
            "logit_diff": own - max(rivals) if rivals else None,
        }


def finding(metrics: Sequence[Row], view: str) -> str:
    parts = [
        f"{with_interval(row)} on {row['role']} questions"
        + (" whose answer is in view" if "answer_in_view" in row else "")
        + (f" (floor {row['floor']:.2f})" if "floor" in row else "")
        for row in matching(metrics, metric="accuracy", view=view)
    ]
    return f"Under the view {view}, accuracy is {'; '.join(parts)}."
