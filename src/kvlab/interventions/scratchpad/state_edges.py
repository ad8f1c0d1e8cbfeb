"""Which attention edges carry the edited phase to the next state?"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvlab.analysis.metrics import Row, estimate, grouped, matching, share_of, summarize
from kvlab.engine import views
from kvlab.engine.residual import ResidualEdit
from kvlab.errors import KvlabError, require_count
from kvlab.interventions import wording
from kvlab.interventions.scratchpad import register
from kvlab.interventions.scratchpad.cases import CELL, PHASE, SAME_MOVE, Case
from kvlab.interventions.scratchpad.register import SUBSPACE, Register, RegisterEdit
from kvlab.interventions.trial import Batch, Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval

SINGLE, GREEDY, RESTORED, EVERY = "best_edge", "greedy_set", "all_but_greedy_set", "all"
_SOURCES = {"phase": PHASE, "cell": CELL}


class Edge(NamedTuple):
    """Attention from the later tokens to one token, in one layer: by all heads, or by one."""

    layer: int
    head: int | None

    def __str__(self) -> str:
        return str(self.layer) if self.head is None else f"{self.layer}.{self.head}"


type Cut = tuple[str, Sequence[Edge]]  # the source token, and the edges from it


class Edited(NamedTuple):
    batch: Batch[Case]
    edit: ResidualEdit


@dataclass(kw_only=True)
class StateEdges(RegisterEdit):
    """Edges are chosen on the calibration split, and their shares are measured on the test split."""

    by_head: bool = False
    max_edges: int = 4
    enough: float = 0.9  # the search ends once this share of the effect is gone

    def check(self, trial: Trial) -> None:
        require_count("intervention.max_edges", self.max_edges)
        if not (isinstance(self.enough, int | float) and 0 < self.enough <= 1):
            raise KvlabError(f"intervention.enough is a share above 0 and up to 1, not {self.enough!r}.")
        super().check(trial)

    def measure(self, lab: Lab) -> Result:
        trial, layer, site = lab.trial, self.own_layer(lab.trial), self.site(lab.trial)
        fitted = Register(lab, [layer], self.seed)

        def edited(batch: Batch) -> Edited:
            shift = fitted.shift(SUBSPACE, fitted.differences(batch, [layer])[layer], layer, site["rank"])
            return Edited(batch, register.at_phase(shift, layer))

        # Below the edit, the phase token's entries are the unedited ones.
        heads = range(lab.lm.num_heads) if self.by_head else [None]
        edges = [Edge(each, head) for each in range(layer, lab.lm.num_layers) for head in heads]
        chosen = self._search(
            lab, list(map(edited, lab.batches(register.of_test(trial.fit, SAME_MOVE), self.name))), edges
        )
        cuts = self._cuts(edges, chosen)

        def work(batch: Batch) -> Iterator[Row]:
            whole, *effects = _effects(lab, edited(batch), [("phase", []), *(cut for _, cut in cuts)]).tolist()
            for (conditions, _), left in zip(cuts, effects, strict=True):
                for labels, before, after in zip(batch.labels, whole, left, strict=True):
                    numbers = {"effect": after, "uncut_effect": before, "effect_removed": before - after}
                    yield {key: labels[key] for key in ("example", "unit")} | site | conditions | numbers

        return self._result(lab.rows(register.of_test(trial.test, SAME_MOVE), self.name, work), site)

    def _search(self, lab: Lab, batches: Sequence[Edited], edges: Sequence[Edge]) -> list[Edge]:
        """Add the edge that leaves the least effect, until enough is gone or none helps."""

        def left(sets: Sequence[Sequence[Edge]]) -> Tensor:
            return torch.cat([_effects(lab, each, [("phase", some) for some in sets]) for each in batches], 1).mean(1)

        chosen: list[Edge] = []
        whole = least = float(left([[]]))
        while not chosen or (len(chosen) < min(self.max_edges, len(edges)) and least > (1 - self.enough) * whole):
            unused = [edge for edge in edges if edge not in chosen]
            effects = left([[*chosen, edge] for edge in unused])
            if chosen and effects.min() >= least:
                break
            chosen, least = [*chosen, unused[int(effects.argmin())]], float(effects.min())
        return chosen

    def _cuts(self, edges: Sequence[Edge], chosen: Sequence[Edge]) -> list[tuple[Row, Cut]]:
        def named(cut: str, source: str, some: Sequence[Edge], shown: Sequence[Edge]) -> tuple[Row, Cut]:
            return {"cut": cut, "source": source, "edges": ", ".join(map(str, shown))}, (source, some)

        sets = {SINGLE: chosen[:1], GREEDY: chosen}
        return [
            *(named(cut, source, some, some) for cut, some in sets.items() for source in _SOURCES),
            named(RESTORED, "phase", [edge for edge in edges if edge not in chosen], chosen),
            named(EVERY, "phase", edges, []),
            *(
                (
                    {"source": "phase", "layer": edge.layer} | ({"head": edge.head} if self.by_head else {}),
                    ("phase", [edge]),
                )
                for edge in edges
            ),
        ]

    def _result(self, rows: list[Row], site: Row) -> Result:
        by = [*site, "cut", "source", "edges", "layer", "head"]
        whole = estimate(matching(rows, cut=EVERY), "uncut_effect") | {"metric": "effect", "cut": "none"} | site
        metrics = [whole, *summarize(rows, ["effect"], by)]
        if wording.sign(whole) <= 0:
            finding = f"The edit's effect is {with_interval(whole)} nats, not above zero, so no edge can carry it."
            return Result(metrics, rows, [finding])
        for conditions, group in grouped(rows, by).items():
            metrics.append(
                share_of(group, "effect_removed", "uncut_effect") | {"metric": "share_removed"} | dict(conditions)
            )
        shares = {(row.get("cut"), row["source"]): row for row in matching(metrics, metric="share_removed")}
        unit = "layer.head" if self.by_head else "layer"
        finding = (
            f"The edit's effect is {with_interval(whole)} nats. Cutting attention to the phase token in {unit} "
            f"{shares[SINGLE, 'phase']['edges']} removes {with_interval(shares[SINGLE, 'phase'])} of it, and in "
            f"{shares[GREEDY, 'phase']['edges']} {with_interval(shares[GREEDY, 'phase'])}. The same edges from the "
            f"cell token remove {with_interval(shares[GREEDY, 'cell'])}. With all edges cut, restoring these "
            f"brings back {1 - shares[RESTORED, 'phase']['value']:.2f}."
        )
        return Result(metrics, rows, [finding], {self.name: partial(figures.edges_by_layer, self.name)})


def _effects(lab: Lab, edited: Edited, cuts: Iterable[Cut]) -> Tensor:
    """[cuts, cases]: the edit's effect, each time against the unedited run under the same cut."""
    made: dict[tuple[str, Edge], views.View] = {}  # variants are seen to be alike if they hold the same view
    variants = []
    for source, edges in cuts:
        cut = [
            made.setdefault((source, edge), views.cut(_SOURCES[source], layers=edge.layer, heads=edge.head))
            for edge in edges
        ]
        variants += [edited.batch.cache.under(*cut, edited.edit), edited.batch.cache.under(*cut)]
    leads = torch.stack([register.lead(scores) for scores in lab.lm.score_many(variants, edited.batch.queries)])
    return leads[0::2] - leads[1::2]
