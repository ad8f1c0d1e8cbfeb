"""Each claim, the paper's figure for it, ours, and the rule that decides it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kvlab.analysis.metrics import Row, above_floor, clearly_above, matching, mostly
from kvlab.interventions import wording
from kvlab.interventions.effects import UNEDITED
from kvlab.interventions.scratchpad import state_edges, state_probe, tracking
from kvlab.interventions.scratchpad.register import ORTHOGONAL, RANDOM, SUBSPACE
from kvlab.interventions.scratchpad.state_edit import SELECTIVITIES, is_used
from kvlab.reporting.tables import with_interval
from kvlab.studies.base import Evidence, Outcome, Rule
from kvlab.studies.registers.runs import FINAL, LONGER, RUNNING, TASKS

_SUFFICES = 0.9  # of the agreement at the preset rank
_LOW_RANK = 2
_PAPER = {
    "used": ("0.80; Mistral 0.93", "0.91; Mistral 0.94"),
    "move_swap": ("+0.57", "+0.68"),
    "conflict": ("+0.59", "+0.81"),
    "rank": ("1", "2"),
    "edges": ("94%, one edge (layer 22)", "69%, four edges"),
    "own_prefix": ("0.66", "0.90"),
}


def _rows(evidence: Evidence, run: str, base: bool = False, **conditions: Any) -> list[Row]:
    return [row for row in evidence.rows(run, layer=None, **conditions) if (row["reader"] == "base") == base]


def _row(evidence: Evidence, run: str, base: bool = False, **conditions: Any) -> Row:
    (row,) = _rows(evidence, run, base, **conditions)
    return row


def written(evidence: Evidence, run: str, base: bool = False) -> Outcome:
    step, whole = (_row(evidence, run, base, metric="accuracy", role=role) for role in tracking.ROLES[:2])
    return f"next state {with_interval(step)}, all states {with_interval(whole)}", mostly(whole)


def represented(evidence: Evidence, run: str, base: bool = False) -> Outcome:
    """At its own token even a random network gives the phase away, so the token before it decides."""
    before, at = (_row(evidence, run, base, site=site) for site in state_probe.SITES)
    return f"at its token {with_interval(at)}, a token earlier {with_interval(before)}", above_floor(before)


def used(evidence: Evidence, run: str, base: bool = False) -> Outcome:
    rows = _rows(evidence, run, base, intervention="state_edit")
    agreement, swap = (matching(rows, metric=name, edit=SUBSPACE)[0] for name in ("edit_agreement", SELECTIVITIES[0]))
    return f"agreement {with_interval(agreement)}, move swap {with_interval(swap)}", is_used(rows)


def _if_used(evidence: Evidence, run: str, verdict: bool) -> bool | None:
    """A control or a mechanism says nothing where there is no effect."""
    return verdict if used(evidence, run)[1] else None


def _others_unused(evidence: Evidence, running: str, final: str) -> Outcome:
    pretrained, direct = used(evidence, running, base=True), used(evidence, final)
    return f"pretrained: {pretrained[0]}; final-answer: {direct[0]}", not (pretrained[1] or direct[1])


def _controls(evidence: Evidence, run: str) -> Outcome:
    rows = {edit: _row(evidence, run, metric="edit_agreement", edit=edit) for edit in (RANDOM, ORTHOGONAL, UNEDITED)}
    is_idle = not any(clearly_above(row, rows[UNEDITED]) for row in rows.values())
    return ", ".join(f"{edit} {with_interval(row)}" for edit, row in rows.items()), _if_used(evidence, run, is_idle)


def _selective(evidence: Evidence, run: str, metric: str) -> Outcome:
    row = _row(evidence, run, metric=metric, edit=SUBSPACE)
    is_followed = mostly(_row(evidence, run, metric="edit_agreement", edit=SUBSPACE))  # an idle edit scores -1 too
    return with_interval(row), wording.sign(row) > 0 if row["n"] and is_followed else None


def _rank(evidence: Evidence, run: str, sweeps: str) -> Outcome:
    needed = _SUFFICES * _row(evidence, run, metric="edit_agreement", edit=SUBSPACE)["value"]
    rows = evidence.rows(sweeps, metric="edit_agreement", edit=SUBSPACE, sweep="rank")
    least = min((row for row in rows if row["value"] >= needed), key=lambda row: row["rank"], default=rows[-1])
    return f"rank {least['rank']} gives {with_interval(least)}", _if_used(evidence, run, least["rank"] <= _LOW_RANK)


def _edges(evidence: Evidence, run: str, edges: str) -> Outcome:
    shares = {(row["cut"], row["source"]): row for row in _rows(evidence, edges, metric="share_removed")}
    if not shares:
        return "the edit has no effect to remove", None
    single, greedy = shares[state_edges.SINGLE, "phase"], shares[state_edges.GREEDY, "phase"]
    control, rest = shares[state_edges.GREEDY, "cell"], shares[state_edges.RESTORED, "phase"]
    ours = f"layer {single['edges']} removes {with_interval(single)}"
    ours += f", layers {greedy['edges']} {with_interval(greedy)}" * (greedy["edges"] != single["edges"])
    ours += f"; from the cell token {with_interval(control)}; restored alone, {1 - rest['value']:.2f} is back"
    return ours, _if_used(evidence, run, mostly(greedy) and clearly_above(greedy, control))


def _own_prefix(evidence: Evidence, trained: str, run: str, metric: str) -> Outcome:
    real, control = (_row(evidence, run, metric=metric, edit=edit) for edit in (SUBSPACE, RANDOM))
    kept = _row(evidence, run, metric="prefix_kept")
    ours = f"{with_interval(real)}, random {with_interval(control)}; "
    ours += f"{round(kept['value'] * kept['n'])} of {kept['n']} prefixes kept"
    return ours, _if_used(evidence, trained, mostly(real) and clearly_above(real, control)) if real["n"] else None


def _longer(evidence: Evidence, *runs: str) -> Outcome:
    rows = [_row(evidence, run, metric="accuracy", role=tracking.ALL_STATES) for run in runs]
    ours = ", ".join(f"{row['moves']} moves {with_interval(row)}" for row in rows)
    return f"all states right: {ours}", all(map(mostly, rows))


def _other_format(evidence: Evidence, run: str) -> Outcome:
    (states, _), (edits, verdict) = written(evidence, run), used(evidence, run)
    return f"{states}; {edits}", verdict


def _rules(task: str) -> Iterator[Rule]:
    paper = {name: figures[TASKS.index(task)] for name, figures in _PAPER.items()}
    run = f"{task}_{RUNNING}"
    own = [run, f"{task}_own_prefix"]
    swap, conflict = (partial(_selective, metric=metric) for metric in SELECTIVITIES)
    step, answer = (partial(_own_prefix, metric=metric) for metric in ("edit_agreement", "final_agreement"))
    for rule in (
        Rule("the running-state model writes its states", "", written, [run]),
        Rule("it computes from the edited state", paper["used"], used, [run]),
        Rule("the pretrained and final-answer models don't", "near chance", _others_unused, [run, f"{task}_{FINAL}"]),
        Rule("random and orthogonal edits do nothing", "0.02", _controls, [run]),
        Rule("the same edit follows a swapped move", paper["move_swap"], swap, [run]),
        Rule("the donor's future is not copied", paper["conflict"], conflict, [run]),
        Rule(f"a rank of {_LOW_RANK} or less suffices", paper["rank"], _rank, [run, f"{task}_sweeps"]),
        Rule("a few edges from the phase token carry the update", paper["edges"], _edges, [run, f"{task}_edges"]),
        Rule("the state is used on the model's own prefix", paper["own_prefix"], step, own),
        Rule("the final answer follows the edit", "", answer, own),
        Rule("it keeps track of longer sequences", "", _longer, [f"{run}_{moves}_moves" for moves in LONGER]),
        Rule("the state is used with each move just before it", "", _other_format, [f"{task}_interleaved"]),
        Rule("the state is used with unnumbered moves", "", _other_format, [f"{task}_unnumbered"]),
    ):
        yield rule._replace(text=f"{task.upper()}: {rule.text}")


CLAIMS = [rule for alike in zip(*map(_rules, TASKS), strict=True) for rule in alike]
