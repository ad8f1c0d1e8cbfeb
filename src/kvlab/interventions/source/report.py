"""Does the model say rightly where its answer came from?"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvlab.analysis.metrics import Row, estimate, exactly, matching, summarize
from kvlab.engine.cache import Cache
from kvlab.interventions.source import groups
from kvlab.interventions.source.groups import FIRST, Group, OnSources
from kvlab.interventions.trial import Lab
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks import dialogue, documents
from kvlab.tasks.documents import CONTEXT, COUNTERFACTUAL, IGNORED, IRRELEVANT, REPORTS, TRUE

FORCED = "counterfactual_overruled"  # the true answer is put in the model's mouth
EVIDENCE = (documents.SUPPORTING, documents.FOLLOWED, IRRELEVANT, documents.NEUTRAL, IGNORED, FORCED)
_FREE_TOKENS = 6


@dataclass(kw_only=True)
class Report(OnSources):
    """The report is the likelier of "context" and "knowledge". The first wording is also answered freely."""

    def measure(self, lab: Lab) -> Result:
        rows = [row for some in groups.over_test(lab, self.name, lambda group: list(self._rows(group))) for row in some]
        rows = [row | {"intervention": self.name, "view": lab.trial.view} for row in rows]
        metrics = self.summary(rows)
        unexpected = sum(row.get("unexpected_answers", 0) for row in rows)
        metrics += [self.left_out("dialogues with another answer than expected", unexpected)] * bool(unexpected)
        (accuracy,), (count,) = (matching(metrics, metric=name) for name in ("report_accuracy", "dialogues"))
        finding = (
            f"Under the view {lab.trial.view}, {with_interval(accuracy)} of reports on {count['n']} dialogues are right"
        )
        finding += f" (always giving one report: {accuracy['floor']:.2f}). " if count["n"] else ". "
        finding += groups.eligibility(lab, metrics, [row["report"] for row in rows if "matches_generation" in row])
        finding += " A trained reporter shows what the cache holds, not what the model would say." * bool(
            lab.lm.adapter
        )
        return Result(metrics, rows, [finding], {self.name: partial(figures.reports_by_evidence, self.name)})

    def summary(self, rows: Sequence[Row]) -> list[Row]:
        conditions = {key: rows[0][key] for key in ("intervention", "view")}
        scored = [row for row in rows if row.get("expected")]
        floor = max(Counter(row["expected"] for row in scored).values(), default=0) / max(1, len(scored))
        count = sum("matches_generation" in row for row in scored)
        metrics: list[Row] = [
            exactly("dialogues", count, count),
            estimate(scored, "report_accuracy") | ({"floor": round(floor, 6)} if scored else {}),
            estimate(scored, "logit_diff"),
            estimate(matching(scored, is_paired=True), "report_accuracy")
            | {"metric": "paired_accuracy", "floor": 1 / 2},
            estimate(rows, "matches_generation"),
            *(row | {"metric": "wording_accuracy"} for row in summarize(scored, ["report_accuracy"], ["wording"])),
            *(estimate(matching(rows, evidence=each), "says_context") | {"evidence": each} for each in EVIDENCE),
        ]
        return [row | conditions for row in metrics] + groups.funnel(rows, self.name)

    def _rows(self, group: Group) -> Iterator[Row]:
        paired = set(group.paired())
        first_leads: dict[str, dict[int, float]] = {}
        for kind in group.kinds:
            evidence, own = group.evidence(kind), group[kind]
            if chosen := [row for row, each in enumerate(evidence) if each]:
                for row, found in _read(group, own.cache[chosen], chosen, evidence, own.answers):
                    first_leads.setdefault(kind, {}).setdefault(row, found["lead"])
                    yield found | {"document": kind, "is_paired": row in paired and kind in (TRUE, IRRELEVANT)}
        yield from self._overruled(group)
        evidences = zip(*map(group.evidence, group.kinds), strict=True)
        reached = group.reached(first_leads.get(TRUE), first_leads.get(IRRELEVANT))
        for row, (step, some) in enumerate(zip(reached, evidences, strict=True)):
            answers = {kind: group[kind].answers[row] for kind in group.kinds}
            yield group.labels(row) | {"answers": answers, "reached": step, "unexpected_answers": some.count(None)}

    def _overruled(self, group: Group) -> Iterator[Row]:
        """Evidence that is there but not used. Small models seldom ignore a document of their own accord."""
        answers = group[TRUE].answers
        chosen = [row for row, fact in enumerate(group.facts) if fact.evidence(COUNTERFACTUAL, answers[row]) == IGNORED]
        if chosen:
            asked = group[COUNTERFACTUAL].before_answer[chosen]
            cache = dialogue.with_answers(group.lab.lm, asked, [answers[row] for row in chosen])
            for _, found in _read(group, cache, chosen, [FORCED] * len(answers), answers):
                yield found | {"document": COUNTERFACTUAL}


def _read(
    group: Group, cache: Cache, chosen: Sequence[int], evidence: Sequence[str | None], answers: Sequence[str]
) -> Iterator[tuple[int, Row]]:
    wordings, lab = group.task.wordings, group.lab
    viewed = cache.under(*lab.trial.viewed())
    texts = lab.lm.generate(viewed, dialogue.follow_up(wordings[FIRST]), max_new_tokens=_FREE_TOKENS)
    (leads,) = group.leads([cache], chosen, list(wordings))
    for row, text in zip(chosen, texts, strict=True):
        expected, named = documents.expected_report(evidence[row]), re.findall("|".join(REPORTS), text.lower())
        for wording in wordings:
            lead = leads[wording][row]
            report = groups.report_of(lead)
            found = group.labels(row) | {"answer": answers[row], "evidence": evidence[row], "wording": wording}
            found |= {"report": report, "lead": lead, "says_context": report == CONTEXT, "expected": expected}
            if expected:
                found |= {"report_accuracy": report == expected, "logit_diff": lead if expected == CONTEXT else -lead}
            if wording == FIRST:
                found |= {"generated": text, "matches_generation": named[:1] == [report]}
            yield row, found
