"""Does the answer depend on attention to a span?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from kvlab.analysis.metrics import Row, grouped, matching, summarize
from kvlab.engine import views
from kvlab.engine.architecture import Indices
from kvlab.engine.cache import Cache
from kvlab.engine.trees import grow_tree
from kvlab.errors import require_choice
from kvlab.interventions import effects, wording
from kvlab.interventions.base import Intervention
from kvlab.interventions.trial import Batch, Item, Lab, Trial
from kvlab.prompts.tokens import At, Span
from kvlab.reporting import figures
from kvlab.reporting.result import Result

MAIN, CONTROL = "knockout", "other_tokens"


@dataclass(kw_only=True)
class Knockout(Intervention):
    """Cut attention to `span`. The control cuts as many other visible tokens, or all if there are fewer."""

    to: str | Sequence[str] | None = None  # a later span of the prompt that may not attend; by default the question
    layers: Indices = None
    heads: Indices = None
    sweep: str | None = None  # also cut each of the "layers" alone, or each of their "heads"

    def check(self, trial: Trial) -> None:
        trial.blueprint.architecture.layers(self.layers)
        trial.blueprint.architecture.heads(self.heads)
        if self.sweep is not None:
            require_choice("sweep", self.sweep, ["layers", "heads"])
        trial.require_visible(self.own_span(trial), unless=self.to is not None)
        for item in trial.test if self.to is not None else ():
            if max(item.prompt.positions(self.to or ()), default=0) <= item.prompt.positions(self.own_span(trial))[0]:
                item.prompt.fail(
                    f"{self.to!r} does not come after {self.own_span(trial)!r}, so it never attends to it."
                )

    def measure(self, lab: Lab) -> Result:
        own = [len(item.prompt.positions(self.own_span(lab.trial))) for item in lab.trial.test]
        others = [len(self._other_tokens(lab.trial, item)) for item in lab.trial.test]
        caveat = f" The control is weaker: it found only {sum(others) / sum(own):.0%} as many tokens to cut."
        rows = effects.on_test_split(lab, self.name, lambda batch: self._variants(lab, batch, all(others)), MAIN)
        metrics = summarize(rows, effects.METRICS, ["intervention", "view", "role", "edit", "layer", "head"])
        site = self.site_in_words(lab.trial, self.layers)
        findings = [
            f"With attention {'' if self.to is None else f'from {self.to!r} '}to {site} cut, "
            + wording.against_unedited(metrics, row, "are answered right")
            + wording.verdict(metrics, MAIN, wording.ANSWER_DIRECTIONS, role=row["role"], layer=None)
            + caveat * (all(others) and others != own)
            + _format_sweep(rows, row["role"])
            + wording.never_answers(matching(rows, role=row["role"]))
            for row in matching(metrics, metric="own_answer", edit=MAIN, layer=None)
        ]
        drawn = {self.name: partial(figures.effect_and_controls, self.name, f"Knockout of {site}")}
        title = f"Knockout of {self.own_span(lab.trial)!r}"
        if self.sweep == "layers":
            drawn[f"{self.name}_by_layer"] = partial(figures.effect_curves, self.name, title, "layer")
        elif self.sweep == "heads":
            drawn[f"{self.name}_by_head"] = partial(figures.head_map, self.name, title, MAIN)
        return Result(metrics, rows, findings, drawn)

    def _variants(self, lab: Lab, batch: Batch, controlled: bool) -> Iterator[tuple[Row, Cache]]:
        shape = lab.trial.blueprint.architecture
        places: list[tuple[Row, Indices, Indices]] = [({}, self.layers, self.heads)]
        for layer in shape.layers(self.layers) if self.sweep else ():
            if self.sweep == "layers":
                places.append(({"layer": layer}, layer, self.heads))
            else:
                places += [({"layer": layer, "head": head}, layer, head) for head in shape.heads(self.heads)]
        targets: dict[str, Span] = {MAIN: self.own_span(lab.trial)}
        if controlled:
            targets[CONTROL] = At([self._other_tokens(lab.trial, item) for item in batch.items])
        for place, layers, heads in places:
            for edit, span in targets.items():
                view = views.cut(span, to=self.to, layers=layers, heads=heads)
                cache = batch.cache.under(view) if self.to is None else lab.lm.write(batch.cache.prompts, view=view)
                yield {"edit": edit, **place}, cache

    def _other_tokens(self, trial: Trial, item: Item) -> list[int]:
        prompt, visible = item.prompt, trial.task.views[trial.view]
        cut = prompt.positions(self.own_span(trial))
        if self.to is not None:
            reachable = set(range(prompt.positions(self.to)[0]))
        else:
            reachable = set(range(len(prompt)) if visible is None else prompt.positions(visible))
            reachable &= set(range(grow_tree(trial.blueprint.tokenizer, prompt, item.queries).cached))
        others = sorted(reachable - {0, *cut})
        return Random(f"{self.seed} {item.example.content_hash}").sample(others, min(len(cut), len(others)))


def _format_sweep(rows: Sequence[Row], role: str) -> str:
    swept = [row for row in rows if "layer" in row]
    if not swept:
        return ""
    keys = [key for key in ("layer", "head") if key in swept[0]]

    def describe(cell: Row) -> str:
        name = " ".join(f"{key} {cell[key]}" for key in keys)
        return f"{name} {'lowers' if cell['value'] < 0 else 'raises'} it by {abs(cell['value']):.2f}"

    cell_count = len(grouped(swept, ["role", *keys]))
    return wording.format_strongest_cells(matching(swept, role=role), MAIN, keys, cell_count, describe)
