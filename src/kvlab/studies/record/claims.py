"""Each claim, the paper's figure for it, ours, and the rule that decides it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kvlab.analysis.metrics import Row, above_floor, matching
from kvlab.interventions import footprint, routing, wording
from kvlab.reporting.tables import with_interval
from kvlab.studies.base import Evidence, Outcome, Rule
from kvlab.studies.record.runs import CHAINS, FORMATS


def accuracies(evidence: Evidence, run: str, view: str = "op_only", base: bool = False) -> list[Row]:
    """One row for each role that is trained on, without the questions whose answer stands in view."""
    rows = evidence.rows(run, metric="accuracy", view=view, intervention=None, answer_in_view=None)
    return [row for row in rows if (row["reader"] == "base") == base and row["role"] != footprint.UNTOUCHED]


def cells(evidence: Evidence, run: str) -> list[Row]:
    return [row for row in evidence.rows(run, metric="effect") if "layer" in row]


def _trained(evidence: Evidence, run: str, **conditions: Any) -> list[Row]:
    return [row for row in evidence.rows(run, **conditions) if row["reader"] != "base"]


def _listed(rows: Sequence[Row], floors: bool = True) -> str:
    return ", ".join(
        f"{row['role']} " * (len(rows) > 1)
        + with_interval(row)
        + (f" (floor {row['floor']:.2f})" if floors and "floor" in row else "")
        for row in rows
    )


def _bound(rows: Sequence[Row]) -> list[Row]:
    """To claim recovery of a swap, it is not enough to know both values without their places."""
    return [row | {"floor": 1 / 2} if row["role"] == "read_written" else row for row in rows]


def _all_above(rows: Sequence[Row]) -> bool | None:
    """Undecided where the rows disagree."""
    verdicts = {above_floor(row) for row in rows}
    return verdicts.pop() if len(verdicts) == 1 else None


def _if_learned(evidence: Evidence, verdict: bool | None, run: str = "isolation") -> bool | None:
    """A control or a limit says nothing about a reader that never learned."""
    return verdict if _all_above(_bound(accuracies(evidence, run))) else None


def _none_above(rows: Sequence[Row]) -> bool | None:
    return not any(map(above_floor, rows)) if rows else None


def _recoverable(evidence: Evidence, isolation: str, ordinary: str) -> Outcome:
    own, other = _bound(accuracies(evidence, isolation)), accuracies(evidence, ordinary)
    base = accuracies(evidence, isolation, base=True)
    values = f"with {own[0]['values']}: " if "values" in own[0] else ""
    ours = f"{values}isolation {_listed(own)}; ORD {_listed(other, False)}; base {_listed(base, False)}"
    return ours, _none_above(other + base) and _all_above(own)


def _payload(evidence: Evidence, run: str) -> Outcome:
    floor = {"floor": accuracies(evidence, run)[0]["floor"]}
    rows = _bound([row | floor for row in _trained(evidence, run, metric="donor_following", intervention="payload")])
    controls = _trained(evidence, run, metric="donor_following", intervention="payload_control")
    return f"{_listed(rows)}; at most {max(row['value'] for row in controls):.2f} under each control", _all_above(rows)


def _footprint(evidence: Evidence, run: str) -> Outcome:
    rows = _trained(evidence, run, intervention="footprint")
    ours = _listed(matching(rows, metric="accuracy", answer_in_view=None))
    if effects := _trained(evidence, run, intervention="payload", metric="effect"):
        ours += f"; nats towards a donor's value: {_listed(effects)}"
    return ours, footprint.holds(rows)


def _routing(evidence: Evidence, run: str, reader: str = "base") -> Outcome:
    rows = evidence.rows(run, intervention="routing", reader=reader)
    same, new = routing.DONORS
    rises = [
        f"{outcome.replace('_', ' ')} {with_interval(row)}"
        for outcome, edit in {"same_value": same, "same_name": same, "same_line": same, "donor_answer": new}.items()
        for row in matching(rows, metric="rise", outcome=outcome, edit=edit)
    ]
    return f"rise in the share of answers: {', '.join(rises)}", routing.by_value(rows)


def _site(evidence: Evidence, *runs: str) -> Outcome:
    """Two sites coincide if their windows overlap, and the maps' strongest cells include a common one."""
    windows = [_confirmed(evidence, run) for run in runs]
    described = [
        f"{evidence.rows(run)[0]['reader']} reader: "
        + (f"tokens {found[0]['tokens']} ({found[0]['text']!r}), layers {found[0]['layers']}" if found else "no site")
        for run, found in zip(runs, windows, strict=True)
    ]
    if not all(windows):
        return "; ".join(described), None
    first, second = (
        {(row["token"], row["layer"]) for row in wording.rank_cells(cells(evidence, run)) if wording.sign(row) > 0}
        for run in runs
    )
    (alike,) = matching(evidence.metrics, metric="map_correlation", run=runs[0], against=runs[1])
    described.append(f"{len(first & second)} of their {len(first)} and {len(second)} strongest cells are shared")
    described.append(f"the maps' correlation is {with_interval(alike)}")
    return "; ".join(described), bool(first & second) and _overlap(windows[0][0], windows[1][0])


def _confirmed(evidence: Evidence, run: str) -> list[Row]:
    """The chosen window, if its effect and the whole span's are both found again on held-out worlds."""
    signs = [wording.sign(row) for row in evidence.rows(run, metric="effect", edit="transplant") if "site" in row]
    return evidence.rows(run, metric="share_kept") if signs == [1, 1] else []


def _overlap(first: Row, second: Row) -> bool:
    def ends(side: str) -> list[list[int]]:
        return [[int(end) for end in window[side].replace(",", "-").split("-")] for window in (first, second)]

    return all(max(map(min, ends(side))) <= min(map(max, ends(side))) for side in ("tokens", "layers"))


def _filler(evidence: Evidence, run: str) -> Outcome:
    rows = accuracies(evidence, run, "filler_only")
    ours = f"{_listed(rows)}, against {_listed(accuracies(evidence, run), False)} from the operation"
    return ours, _if_learned(evidence, _none_above(rows), run)


def _empty(evidence: Evidence, run: str) -> Outcome:
    rows = _trained(evidence, run, metric="own_answer", edit="empty")
    return _listed(rows), _if_learned(evidence, _none_above(rows))


def _uninformed(evidence: Evidence, blocked: str, shuffled: str) -> Outcome:
    """The shuffled reader is tested on the true caches, which is the harder test."""
    first, second = accuracies(evidence, blocked, "blocked"), accuracies(evidence, shuffled)
    return f"blocked {_listed(first)}; shuffled caches {_listed(second)}", _none_above(first + second)


def _cost(evidence: Evidence, run: str, ordinary: str) -> Outcome:
    (cost,) = evidence.rows(run, metric="open_cost", against=ordinary)
    return f"{with_interval(cost)} less than ORD", wording.sign(cost) > 0


def _mixed(evidence: Evidence, run: str, isolation: str, ordinary: str) -> Outcome:
    """There must be a cost to remove, and the reader must keep its access."""
    (cost, remains), had_cost = _cost(evidence, run, ordinary), _cost(evidence, isolation, ordinary)[1]
    ours = f"{cost}; under op_only {_listed(_bound(accuracies(evidence, run)))}"
    return ours, _if_learned(evidence, not remains, run) if had_cost else None


def _new_values(evidence: Evidence, run: str) -> Outcome:
    """A reader may have learned to say only the words that it met, so the choice among the new ones decides."""
    (row,) = _bound(accuracies(evidence, run))
    (among,) = _trained(evidence, run, metric="candidate_accuracy", view="op_only", role=row["role"])
    among = among | {"floor": row["floor"]}
    ours = f"{with_interval(row)}; among the new values alone {_listed([among])}"
    return ours, _if_learned(evidence, not above_floor(among))


def _new_operation(evidence: Evidence, run: str) -> Outcome:
    """Taking a copy for a swap gets the written box right, so transfer needs both roles."""
    rows = accuracies(evidence, run)
    return _listed(rows), _if_learned(evidence, not _all_above(rows))


def _chains(evidence: Evidence, *runs: str) -> Outcome:
    rows = [accuracies(evidence, run) for run in runs]
    ours = "; ".join(f"{length} operations {_listed(some)}" for length, some in zip(CHAINS, rows, strict=True))
    return ours, _if_learned(evidence, _all_above([row for some in rows for row in some]))


def _other_quantization(evidence: Evidence, run: str, usual: str) -> Outcome:
    rows, (gap,) = _bound(accuracies(evidence, run)), evidence.rows(run, metric="accuracy_lost", against=usual)
    return f"{rows[0]['reader']} {_listed(rows)}; accuracy lost {with_interval(gap)}", _all_above(rows)


def _formats(evidence: Evidence, *runs: str) -> Outcome:
    rows = [row | {"role": row["task"]} for run in runs for row in evidence.rows(run, metric="accuracy", layer=None)]
    return f"on validation worlds: {_listed(rows)}", any(map(above_floor, rows))


def _extends(evidence: Evidence, run: str) -> Outcome:
    """ToMi's questions about beliefs need more than the value, so its question about the first place decides."""

    def deciding(view: str, base: bool = False) -> list[Row]:
        return [row for row in accuracies(evidence, run, view, base) if row["role"] in ("memory", "read")]

    own, opened, base, base_opened = (deciding(view, base) for base in (False, True) for view in ("op_only", "open"))
    ours = f"{_listed(own)}, base {_listed(base, False)}; "
    return ours + f"under open {_listed(opened, False)}, base {_listed(base_opened, False)}", _all_above(own)


_RECOVERY = "isolation 0.75-1.00; ORD at most 0.094 (1B) or 0.25 (7B, 8B); base at most 0.06"
_ONLY_ADDRESSED, _BY_VALUE = "only addressed variables are recoverable", "by value, not name"
_SITES = "one operand-name token, in layers 12-15 (Llama-8B) or 14-17 (Mistral) of 32; the same site as routing"
_CHAIN_RUNS, _PROBES = [f"chain{length}" for length in CHAINS], [f"probe_{name}" for name in FORMATS]
_ISOLATED = "Only an isolation reader recovers the values from the operation's cache"
CLAIMS = [
    Rule(f"{_ISOLATED}: boxes", _RECOVERY, _recoverable, ["isolation", "ord"]),
    Rule(f"{_ISOLATED}: code", _RECOVERY, _recoverable, ["code_isolation", "code_ord"]),
    Rule("The reader gives a donor's value", "it decodes the value read", _payload, ["isolation"]),
    Rule("The footprint holds on five boxes", _ONLY_ADDRESSED, _footprint, ["footprint_boxes"]),
    Rule("The footprint holds on code with digits", _ONLY_ADDRESSED, _footprint, ["footprint_code"]),
    Rule("The footprint holds on a held-out a = b + 1", "it holds", _footprint, ["footprint_increment"]),
    Rule("The base model routes by value, not name: boxes", _BY_VALUE, _routing, ["routing_isolation"]),
    Rule("The base model routes by value, not name: code", _BY_VALUE, _routing, ["routing_code_isolation"]),
    Rule("The isolation reader routes by value", "", partial(_routing, reader="isolation"), ["routing_isolation"]),
    Rule("The ORD reader routes by value", "", partial(_routing, reader="ord"), ["routing_ord"]),
    Rule("Routing by value shares the payload's site", _SITES, _site, ["locate_routing", "locate_binding"]),
    Rule("Routing by line shares the payload's site", "", _site, ["locate_line", "locate_binding"]),
    Rule("A later filler span gives no more than guessing", "0.055", _filler, ["filler"]),
    Rule("A donor with no content gives no more than guessing", "0.013-0.040", _empty, ["isolation"]),
    Rule("Adapters trained with no information stay at the floor", "", _uninformed, ["blocked", "shuffled"]),
    Rule("Isolation costs accuracy under open: boxes", "", _cost, ["isolation", "ord"]),
    Rule("Isolation costs accuracy under open: code", "0.105, 0.168, 0.017", _cost, ["code_isolation", "code_ord"]),
    Rule("Mixing in open examples removes that cost", "", _mixed, ["mixed", "isolation", "ord"]),
    Rule("Access does not transfer to unseen values", "no transfer", _new_values, ["new_values"]),
    Rule("Access does not transfer to an unseen operation", "no transfer", _new_operation, ["new_operation"]),
    Rule("Access carries over to chains of operations", "", _chains, _CHAIN_RUNS),
    Rule("The other quantization recovers the values too", "", _other_quantization, ["quantization", "isolation"]),
    Rule("With all layers adapted, the site is the same", "", _site, ["locate_all_layers", "locate_binding"]),
    Rule("A probe finds the value that code reads, by format", "", _formats, _PROBES),
    Rule("Recovery extends to ToMi, where the words that occur give the answer", "it extends", _extends, ["tomi"]),
    Rule("Recovery extends to GSM8K", "it extends; under open 0.460-0.885 against 0.970", _extends, ["gsm8k"]),
]
