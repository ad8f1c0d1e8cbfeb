"""The state edit on a scratchpad that the model wrote itself, followed through to its final answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.engine.cache import Cache
from kvlab.interventions.effects import UNEDITED
from kvlab.interventions.scratchpad import register
from kvlab.interventions.scratchpad.cases import SAME_MOVE, Case, Cases, phase_line
from kvlab.interventions.scratchpad.lines import own_states
from kvlab.interventions.scratchpad.register import RANDOM, SUBSPACE, Register, RegisterEdit
from kvlab.interventions.trial import Batch, Lab
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.system import Walk
from kvlab.tasks.transitions import Transitions, line

_EDITS = (SUBSPACE, RANDOM, UNEDITED)
_METRICS = ("edit_agreement", "written_agreement", "own_answer", "final_agreement", "final_own_answer")


@dataclass(kw_only=True)
class OwnPrefix(RegisterEdit):
    """A prefix is kept if each of its lines is a state, right or wrong. Its last state is the one edited."""

    def measure(self, lab: Lab) -> Result:
        site, layer = self.site(lab.trial), self.own_layer(lab.trial)
        cases, funnel = [], []
        for case, labels in self._own_cases(lab):
            cases += [case] if case else []
            funnel.append(labels | site)
        fitted = Register(lab, [layer], self.seed)
        work = partial(self._rows, lab, fitted=fitted)
        rows = [row | site for alike in _by_step(cases) for row in lab.rows(alike, self.name, work)]
        rows.sort(key=lambda row: _EDITS.index(row["edit"]))
        none = [dict.fromkeys(_METRICS) | site | {"edit": edit} for edit in _EDITS]
        metrics = summarize(rows or none, _METRICS, [*site, "edit"])
        metrics += summarize(funnel, ["prefix_kept", "prefix_right"], list(site))
        for reason in dict.fromkeys(row["reason"] for row in funnel if row["reason"]):
            metrics.append(self.left_out(reason, len(matching(funnel, reason=reason))))
        drawn = {self.name: partial(figures.agreement_by_edit, self.name)} if rows else {}
        return Result(metrics, rows + funnel, [_finding(metrics, len(cases), len(funnel))], drawn)

    def _own_cases(self, lab: Lab) -> Iterator[tuple[Case | None, Row]]:
        maker = Cases(lab.trial, self.seed)
        task, known = maker.task, {line(state): state for state in maker.system.states}
        steps = _by_step(register.of_test(lab.trial.test, SAME_MOVE))
        for batch in (batch for alike in steps for batch in lab.batches(alike, "generating")):
            cache = lab.lm.write([task.prompt(case.example.spans) for case in batch.items])
            written = own_states(lab.lm, cache, [case.example.steps[: case.step] for case in batch.items])
            for true, lines in zip(batch.items, written, strict=True):
                case, reason = None, "whose own prefix holds a line that is no state"
                if all(each in known for each in lines):
                    *before, last = (known[each] for each in lines)
                    onward = maker.system.walk(last, true.walk.moves[true.step :])
                    walk = replace(true.walk, states=(true.walk.states[0], *before, *onward.states))
                    case = maker.at(true.example, walk, true.step, SAME_MOVE)
                    reason = "" if case else "whose own last state has no edit that would show"
                row = {"example": true.example.name, "unit": true.example.unit, "written": "".join(lines)}
                is_right = lines == [step.answer for step in true.example.steps[: true.step]]
                yield case, row | {"prefix_kept": case is not None, "prefix_right": is_right, "reason": reason}

    def _rows(self, lab: Lab, batch: Batch[Case], fitted: Register) -> Iterator[Row]:
        layer, rank = self.own_layer(lab.trial), self.site(lab.trial)["rank"]
        difference = fitted.differences(batch, [layer])[layer]
        edits = {edit: [register.at_phase(fitted.shift(edit, difference, layer, rank), layer)] for edit in _EDITS[:2]}
        variants = [batch.cache.under(*edits.get(edit, ())) for edit in _EDITS]
        for edit, cache, scores in zip(_EDITS, variants, lab.lm.score_many(variants, batch.queries), strict=True):
            finals = _finals(lab, batch.items, cache, expects_edit=edit == SUBSPACE)
            for row, final in zip(register.outcomes(batch, scores), finals, strict=True):
                yield row | final | {"edit": edit}


def _by_step(cases: Sequence[Case]) -> list[list[Case]]:
    return [list(alike) for _, alike in groupby(sorted(cases, key=lambda case: case.step), key=lambda case: case.step)]


def _finals(lab: Lab, cases: Sequence[Case], cache: Cache, expects_edit: bool) -> Iterator[Row]:
    """Let the model finish the scratchpad. What is expected only spares the generating where it comes true."""
    task = lab.trial.task
    assert isinstance(task, Transitions)

    def edited(case: Case) -> Walk:
        onward = task.system.walk(case.edited, case.walk.moves[case.step :])
        return replace(case.walk, states=case.walk.states[: case.step] + onward.states)

    expected = [task.example("", edited(case) if expects_edit else case.walk) for case in cases]
    steps = [each.steps[case.step :] + each.questions for each, case in zip(expected, cases, strict=True)]
    cache = lab.lm.extend(cache, [phase_line(case.own.phase) for case in cases])
    for case, lines in zip(cases, own_states(lab.lm, cache, steps), strict=True):
        target, own = line(edited(case).states[-1]), line(case.walk.states[-1])
        yield {
            "written": "".join(lines),
            "final_agreement": lines[-1] == target if target != own else None,
            "final_own_answer": lines[-1] == own if target != own else None,
        }


def _finding(metrics: Sequence[Row], kept: int, written: int) -> str:
    def rates(metric: str) -> str:
        real, control = (matching(metrics, metric=metric, edit=edit)[0] for edit in (SUBSPACE, RANDOM))
        return f"{with_interval(real)}, against {with_interval(control)} after a random edit"

    funnel = f"Of {written} prefixes that it wrote, {kept} are kept."
    if not kept:
        return funnel
    return (
        f"{funnel} The next state follows the edit in {rates('edit_agreement')}; "
        f"the final answer in {rates('final_agreement')}."
    )
