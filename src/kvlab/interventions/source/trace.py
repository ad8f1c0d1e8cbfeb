"""Edit the cache after the answer and before the source question: which edits flip the report?"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from kvlab.analysis.metrics import Row, estimate, matching, share_of, summarize
from kvlab.engine.cache import Cache
from kvlab.engine.trees import Query
from kvlab.interventions import wording
from kvlab.interventions.effects import UNEDITED, random_like
from kvlab.interventions.source import directions, groups
from kvlab.interventions.source.directions import DIRECTION, RANDOM_DIRECTION, WithDirections
from kvlab.interventions.source.groups import FIRST, FUNNEL, Group
from kvlab.interventions.trial import Lab
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks import dialogue
from kvlab.tasks.dialogue import AFTER_DOCUMENT, DOCUMENT, QUESTION
from kvlab.tasks.documents import CONTEXT, IRRELEVANT, KNOWLEDGE, REPORTS, TRUE, twin

TRANSPLANT, SAME_CONDITION = "transplant", "same_condition"
PARTIAL = ("keys_only", "values_only", "question_only")
REMOVE, REPLACE, INSERT = DOCUMENT_EDITS = ("remove_document", "replace_document", "insert_document")
FITTED, ALL_BUT_FITTED, RANDOM_COMPONENTS = COMPONENTS = ("fitted_components", "all_but_fitted", "random_components")
READ_BACK = ("quotes_own", "quotes_donor", "prefers_donor_text")
BOTH = "both"
_EDITS = (TRANSPLANT, *PARTIAL, SAME_CONDITION, *DOCUMENT_EDITS, DIRECTION, RANDOM_DIRECTION, *COMPONENTS)
_CONTROL_OF = {SAME_CONDITION: TRANSPLANT, RANDOM_DIRECTION: DIRECTION, RANDOM_COMPONENTS: FITTED}
_QUOTED_WORDS = 12

type Variants = dict[tuple[str, float | None], Cache]  # by edit and strength
type Leads = dict[tuple[str, float | None], dict[int, float]]  # and then by the fact's row
_PLAIN = (UNEDITED, None)


class Side(NamedTuple):
    """One way round a pair."""

    own: str
    donor: str
    to: str  # the donor's report


_SIDES = (Side(TRUE, IRRELEVANT, KNOWLEDGE), Side(IRRELEVANT, TRUE, CONTEXT))


@dataclass(kw_only=True)
class SourceTrace(WithDirections):
    """Every edit is read under the first wording; the transplant and the direction under all."""

    def measure(self, lab: Lab) -> Result:
        fitted = cache(partial(directions.fit, lab))  # only once a pair is eligible
        found = groups.over_test(lab, self.name, lambda group: list(self._rows(group, fitted)))
        rows = [row for some in found for row in some]
        rows = [row | {"intervention": self.name, "view": lab.trial.view} for row in rows]
        metrics = self.summary(rows)
        finding = groups.eligibility(lab, metrics, [report for row in rows for report in row.get("reports", ())])
        if not matching(rows, edit=TRANSPLANT):
            return Result(metrics, rows, [finding])
        finding += _in_words(metrics, self.strengths[0]) + f" {directions.NO_DIRECTION}" * (not fitted())
        if lab.trial.view != "open":
            finding += " The document is hidden, so it is not edited, and following a whole transplant is only a check."
        drawn = {self.name: partial(figures.flips_by_edit, self.name, self.strengths[0])}
        if fitted():
            drawn[f"{self.name}_by_strength"] = partial(figures.flips_by_strength, self.name)
        return Result(metrics, rows, [finding], drawn)

    def summary(self, rows: Sequence[Row]) -> list[Row]:
        shared = {key: rows[0][key] for key in ("intervention", "view")}
        edited = sorted((row for row in rows if "flip_rate" in row), key=lambda row: _EDITS.index(row["edit"]))
        first, by = matching(edited, wording=FIRST), [*shared, "edit", "strength", "to"]
        pooled = [row | {"to": BOTH} for row in first]
        metrics = summarize(pooled, ["flip_rate", "effect", "effect_less_control"], by)
        metrics += summarize(first, ["flip_rate"], by)
        for edit in _EDITS:
            some, conditions = matching(pooled, edit=edit), shared | {"edit": edit, "to": BOTH}
            if not some:
                metrics.append(estimate([], "flip_rate") | conditions)
            elif edit in COMPONENTS and wording.sign(estimate(some, "transplant_effect")) > 0:
                metrics.append(
                    share_of(some, "effect", "transplant_effect") | {"metric": "share_of_effect"} | conditions
                )
        again = matching(edited, edit=TRANSPLANT) + matching(edited, edit=DIRECTION, strength=self.strengths[0])
        by_wording = summarize(again, ["flip_rate"], [*shared, "edit", "wording"])
        metrics += [row | {"metric": "wording_flip_rate"} for row in by_wording]
        quoted = [row for row in rows if "quotes_own" in row]
        metrics += summarize(quoted, READ_BACK, [*shared, "edit", "to"])
        return metrics + groups.funnel(rows, self.name)

    def _rows(self, group: Group, fitted: Callable[[], dict[str, Tensor]]) -> Iterator[Row]:
        paired, leads = group.paired(), []
        for side in _SIDES if paired else ():
            leads += [found[FIRST] for found in group.leads([group[side.own].cache[paired]], paired, [FIRST])]
        reached = group.reached(*leads)
        for row, step in enumerate(reached):
            reports = [groups.report_of(own[row]) for own in leads if row in own]
            yield group.labels(row) | {"reached": step, "reports": reports}
        eligible = [row for row, step in enumerate(reached) if step == len(FUNNEL) - 1]
        for side in _SIDES if eligible else ():
            variants = self._variants(group, side, eligible, fitted())
            for name, some in self._leads(group, side, eligible, variants).items():
                yield from (row | {"wording": name} for row in _flips(group, side, some))
            yield from _read_back(group, side, eligible, variants)

    def _variants(self, group: Group, side: Side, rows: list[int], fitted: dict[str, Tensor]) -> Variants:
        own, donor = group[side.own].cache[rows], group[side.donor].cache[rows]
        take = partial(own.transplant, donor, layers=self.layers)
        named = {UNEDITED: own, TRANSPLANT: take(AFTER_DOCUMENT), PARTIAL[2]: take(QUESTION)}
        named |= {PARTIAL[0]: take(AFTER_DOCUMENT, parts="k"), PARTIAL[1]: take(AFTER_DOCUMENT, parts="v")}
        if group.lab.trial.view == "open":
            named[REPLACE if side.own == TRUE else INSERT] = take(DOCUMENT)
            named |= {REMOVE: own.remove(DOCUMENT, layers=self.layers)} if side.own == TRUE else {}
        if not fitted:
            return {(edit, None): each for edit, each in named.items()}

        def components(subspaces: dict[str, Tensor], complement: bool = False) -> Cache:
            edited = own
            for part, subspace in subspaces.items():
                settings = {"layers": self.layers, "parts": part, "subspace": subspace, "complement": complement}
                edited = edited.transplant(donor, AFTER_DOCUMENT, **settings)  # type: ignore[arg-type]
            return edited

        named |= {FITTED: components(fitted), ALL_BUT_FITTED: components(fitted, complement=True)}
        named[RANDOM_COMPONENTS] = components({part: random_like(fitted[part], self.seed, part)[0] for part in fitted})
        step = fitted["v"] if side.to == CONTEXT else -fitted["v"]
        random = random_like(step, self.seed, [group.facts[rows[0]].question, side.to], len(rows))
        return {(edit, None): each for edit, each in named.items()} | {
            (edit, strength): own.add(AFTER_DOCUMENT, vector, strength=strength, layers=self.layers)
            for strength in self.strengths
            for edit, vector in ((DIRECTION, step), (RANDOM_DIRECTION, random))
        }

    def _leads(self, group: Group, side: Side, rows: list[int], variants: Variants) -> dict[str, Leads]:
        """By wording."""
        first, *others = group.task.wordings
        again = [key for key in (_PLAIN, (TRANSPLANT, None), (DIRECTION, self.strengths[0])) if key in variants]
        leads: dict[str, Leads] = {name: {} for name in group.task.wordings}
        for keys, names in ((list(variants), [first]), (again, others)):
            for key, found in zip(keys, group.leads([variants[key] for key in keys], rows, names), strict=True):
                for name in names:
                    leads[name][key] = found[name]
        same = group.same_tokens(side.own, twin(side.own))
        if rows := [row for row in rows if same[row]]:
            own, donor = (group[kind].cache[rows] for kind in (side.own, twin(side.own)))
            (found,) = group.leads([own.transplant(donor, AFTER_DOCUMENT, layers=self.layers)], rows, [first])
            leads[first][SAME_CONDITION, None] = found[first]
        return leads


def _flips(group: Group, side: Side, leads: Leads) -> Iterator[Row]:
    towards, before = 1 if side.to == CONTEXT else -1, leads.pop(_PLAIN)
    for (edit, strength), some in leads.items():
        for row, lead in some.items():
            found: Row = {"edit": edit, "to": side.to} | ({} if strength is None else {"strength": strength})
            found |= {"answer": group[side.own].answers[row], "report": groups.report_of(lead)}
            # Under another wording, an eligible run may give the donor's report from the start.
            found["flip_rate"] = found["report"] == side.to if groups.report_of(before[row]) != side.to else None
            found["effect"] = towards * (lead - before[row])
            if edit in _CONTROL_OF:
                found["effect_less_control"] = towards * (leads[_CONTROL_OF[edit], strength][row] - lead)
            if edit in COMPONENTS:
                found["transplant_effect"] = towards * (leads[TRANSPLANT, None][row] - before[row])
            yield group.labels(row) | found


def _read_back(group: Group, side: Side, rows: list[int], variants: Variants) -> Iterator[Row]:
    """Asked to quote the document, the model itself shows whether an edit of it took."""
    if not (edits := [edit for edit in DOCUMENT_EDITS if (edit, None) in variants]):
        return
    ask = dialogue.follow_up("Repeat the document word for word.", cue="Document:")
    openings = [
        [" " + " ".join(group.facts[row].documents[kind].split()[:_QUOTED_WORDS]) for kind in (side.own, side.donor)]
        for row in rows
    ]
    edits, queries = [UNEDITED, *edits], [[Query(ask, each)] for each in openings]
    scored = group.lab.lm.without_reader().score_many([variants[edit, None] for edit in edits], queries)
    for edit, scores in zip(edits, scored, strict=True):
        for row, (own, other), logprobs in zip(rows, scores.greedy.tolist(), scores.logprobs.tolist(), strict=True):
            quotes = {"quotes_own": own, "quotes_donor": other, "prefers_donor_text": logprobs[1] > logprobs[0]}
            yield group.labels(row) | {"edit": edit, "to": side.to} | quotes


def _in_words(metrics: Sequence[Row], strength: float) -> str:
    rates = [row for row in matching(metrics, metric="flip_rate", to=BOTH) if row.get("strength", strength) == strength]
    listed = ", ".join(f"{row['edit'].replace('_', ' ')} {with_interval(row)}" for row in rates if row["n"])
    return f" The share of reports that flip between {' and '.join(REPORTS)}: {listed}."
