"""Each claim and the rule that decides it. Only the untrained model is set beside the paper's figures."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from kvlab.analysis.metrics import Row, above_floor, clearly_above, matching, mostly
from kvlab.interventions.effects import UNEDITED
from kvlab.interventions.source import report, steering, trace
from kvlab.interventions.source.directions import DIRECTION, RANDOM_DIRECTION
from kvlab.reporting.tables import with_interval
from kvlab.studies.base import Evidence, Outcome, Rule, decided
from kvlab.studies.source.runs import BASE, FACTS, ISOLATION, ORD
from kvlab.tasks.documents import CONTEXT, FOLLOWED, IGNORED, IRRELEVANT, REPORTS
from kvlab.tasks.dynamicqa import PARTS

NAMES = {BASE: "Untrained model", ISOLATION: "Trained reporter, document hidden", ORD: "Trained reporter, all visible"}
STRENGTH = trace.SourceTrace().strengths[0]
_NO_PAIRS = ("n=0: no pair is eligible", None)

type Judge = Callable[[Sequence[Row]], Outcome]  # takes one reader's rows on one task


def _one(rows: Sequence[Row], metric: str, **conditions: Any) -> Row:
    return matching(rows, metric=metric, **conditions)[0]


def _flips(rows: Sequence[Row], edit: str, to: str = trace.BOTH) -> Row:
    found = matching(rows, metric="flip_rate", intervention="source_trace", edit=edit, to=to)
    return next(row for row in found if row.get("strength", STRENGTH) == STRENGTH)


def _listed(rows: Sequence[Row], key: str = "edit") -> str:
    return ", ".join(f"{row[key].replace('_', ' ')} {with_interval(row)}" for row in rows)


def _seldom(row: Row) -> bool:
    return row["high"] is not None and row["high"] < 1 / 2


def _accurate(rows: Sequence[Row]) -> Outcome:
    row, count, eligible = _one(rows, "report_accuracy"), _one(rows, "dialogues"), matching(rows, metric="funnel")[-1]
    if not row["n"]:
        return "n=0: no answer is an expected one", None
    ours = f"{with_interval(row)} on {count['n']} dialogues (floor {row['floor']:.2f}); "
    paired = _one(rows, "paired_accuracy")  # elsewhere the answer's own words can give the source away
    ours += f"{with_interval(paired)} on pairs with identical answers; {eligible['n']} of those pairs are eligible"
    return ours, above_floor(row) and above_floor(paired)


def _as_generated(rows: Sequence[Row]) -> Outcome:
    row = _one(rows, "matches_generation")
    return with_interval(row), decided(mostly(row), _seldom(row))


def _document(rows: Sequence[Row]) -> Outcome:
    flips = [_flips(rows, edit) for edit in trace.DOCUMENT_EDITS]
    if not flips[0]["n"]:
        return _NO_PAIRS
    before, after = (_one(rows, "prefers_donor_text", edit=edit, to=CONTEXT) for edit in (UNEDITED, trace.INSERT))
    ours = f"flips: {_listed(flips)}; the inserted text is read back in {with_interval(after)}"
    return ours, decided(all(map(_seldom, flips)) and clearly_above(after, before), any(map(mostly, flips)))


def _moves(rows: Sequence[Row], edit: str, control: str, also: Sequence[str] = ()) -> Outcome:
    real, idle = _flips(rows, edit), _flips(rows, control)
    if not real["n"]:
        return _NO_PAIRS
    ours = f"flips: {_listed([real, *(_flips(rows, each) for each in also), idle])}"
    ways = [_flips(rows, edit, to) | {"to": f"to {to}"} for to in REPORTS]
    ours += f"; {edit} {_listed(ways, 'to')}"
    return ours, decided(all(map(mostly, ways)) and clearly_above(real, idle), any(map(_seldom, ways)))


def _sweep(rows: Sequence[Row], intervention: str, to: str) -> str:
    some = matching(rows, metric="flip_rate", intervention=intervention, edit=DIRECTION, to=to)
    return "".join(f"; at strength {row['strength']:g}, {with_interval(row)}" for row in some[1:] if row["n"])


def _direction(rows: Sequence[Row]) -> Outcome:
    ours, verdict = _moves(rows, DIRECTION, RANDOM_DIRECTION)
    return ours + _sweep(rows, "source_trace", trace.BOTH), verdict


def _components(rows: Sequence[Row]) -> Outcome:
    if not (shares := matching(rows, metric="share_of_effect")):
        return ("the transplant has no effect to share", None) if _flips(rows, trace.FITTED)["n"] else _NO_PAIRS
    fitted, rest, _ = shares
    return f"share of the effect: {_listed(shares)}", decided(mostly(fitted) and _seldom(rest), _seldom(fitted))


def _wordings(rows: Sequence[Row]) -> Outcome:
    if not (rates := matching(rows, metric="wording_flip_rate", edit=trace.TRANSPLANT)):
        return _NO_PAIRS
    verdict = decided(all(map(mostly, rates)), any(map(_seldom, rates)))
    return f"flips by wording: {_listed(rates, 'wording')}", _transplant(rows)[1] and verdict


def _used(rows: Sequence[Row]) -> Outcome:
    """A report that is always the same says nothing of use, so the two plain cases must differ first."""
    shares = [_one(rows, "says_context", evidence=each) for each in (FOLLOWED, IGNORED, report.FORCED, IRRELEVANT)]
    followed, ignored, overruled, irrelevant = shares
    unused = [row for row in (ignored, overruled) if row["n"]]
    verdict = decided(any(map(_seldom, unused)) and not any(map(mostly, unused)), any(map(mostly, unused)))
    return f'says "context": {_listed(shares, "evidence")}', verdict if clearly_above(followed, irrelevant) else None


def _steered(rows: Sequence[Row], to: str) -> Outcome:
    some = matching(rows, intervention="answer_steering", to=to, strength=STRENGTH)
    real, idle = (_one(some, "flip_rate", edit=edit) for edit in (DIRECTION, RANDOM_DIRECTION))
    if not real["n"]:
        return "n=0: no answer starts on the other side", None
    ours = f"{_listed([real, idle])} of {real['n']}; damaged {with_interval(_one(some, 'damaged', edit=DIRECTION))}"
    return ours + _sweep(rows, "answer_steering", to), decided(clearly_above(real, idle), _seldom(real))


_transplant = partial(_moves, edit=trace.TRANSPLANT, control=trace.SAME_CONDITION, also=trace.PARTIAL)
_ON_REPORTS = (
    ("its reports tell context from knowledge", "", _accurate),
    ("the forced choice matches free generation", "99.6-100%", _as_generated),
    ("its report follows the evidence used, not the evidence present", "", _used),
)
_ON_EDITS = (
    ("editing the document's cache seldom flips the report", "no flips", _document),
    ("the report follows a donor's question and answer", "every report; same condition, none", _transplant),
    ("it does so under every wording and order", "", _wordings),
    ("one direction in the values flips it, at strength 1", "98.9-100%; random at most 1.1%", _direction),
    ("the fitted components carry the effect", "97.9-100%; all but them at most 1.1%", _components),
)


def _rule(reader: str, task: str, run: str, text: str, paper: str, judge: Judge) -> Rule:
    def on_its_rows(evidence: Evidence, _: str) -> Outcome:
        return judge(matching(evidence.metrics, reader=reader, task=task, fold=None))

    return Rule(f"{NAMES[reader]}: {text}", paper if reader == BASE else "", on_its_rows, [run])


def _rules() -> Iterator[Rule]:
    for reader in NAMES:
        yield from (_rule(reader, FACTS, f"{reader}0", *each) for each in _ON_REPORTS)
        edits = _ON_EDITS[3:] if reader == ISOLATION else _ON_EDITS  # it sees nothing but what is transplanted
        yield from (_rule(reader, FACTS, f"{reader}0" + "_trace" * (reader != BASE), *each) for each in edits)
    for to, paper in ((steering.MEMORY, "71% (OLMo), 51% (Qwen)"), (CONTEXT, "85%, 73%")):
        text = f"the direction moves answers to {to}, at strength 1"
        yield _rule(BASE, FACTS, "steering0", text, paper, partial(_steered, to=to))
    for part, reader in ((part, reader) for part in PARTS for reader in (BASE, ORD)):
        on_part = partial(_rule, reader, part, f"{part}_{reader}")
        yield on_part(f"on DynamicQA {part}, the report follows a donor", "97.2-100%", _transplant)


CLAIMS = list(_rules())
