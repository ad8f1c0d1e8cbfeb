"""At which tokens and layers does a transplant's effect lie?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from kvlab.analysis.metrics import Row, estimate, exactly, matching, share_of, summarize
from kvlab.analysis.windows import Window, smallest_window
from kvlab.engine.cache import Cache
from kvlab.errors import KvlabError, require_count
from kvlab.interventions import effects, wording
from kvlab.interventions.alignment import select_aligned
from kvlab.interventions.transplant import MAIN, Transplant
from kvlab.interventions.trial import Batch, Lab, Trial
from kvlab.prompts.tokens import At
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.examples import Example

_MISALIGNED = "with another token layout than the most common one"


@dataclass(kw_only=True)
class Locate(Transplant):
    """Map each token and layer and choose a window on one split; confirm it, with controls, on another.

    Tokens are counted from the start of the span, so only the examples with the most common layout are used.
    """

    limit: int | None = 32
    keep: float = 0.8  # the share of the whole span's effect that the window must keep
    screen: int | None = None  # measure only this many cells, those that a gradient estimate ranks highest

    needs_fit = True

    def select_examples(
        self, trial: Trial, fit: list[Example], test: list[Example]
    ) -> tuple[list[Example], list[Example]]:
        aligned = select_aligned(trial, self.own_span(trial), self.donor_span, [fit, test])
        trial.left_out[_MISALIGNED] = len(fit) + len(test) - sum(map(len, aligned))
        return aligned[0], aligned[1]

    def check(self, trial: Trial) -> None:
        super().check(trial)
        if not (isinstance(self.keep, int | float) and 0 < self.keep <= 1):
            raise KvlabError(f"keep is a share above 0 and up to 1, not {self.keep!r}.")
        if self.screen is not None:
            require_count("screen", self.screen)
            if self.recompute:
                raise KvlabError("The gradient screen can't follow recompute=True. Leave out one of them.")

    def measure(self, lab: Lab) -> Result:
        trial = lab.trial
        labels, layers = self._token_labels(trial), trial.blueprint.architecture.layers(self.layers)
        whole = Window(range(len(labels)), range(len(layers)))
        rows, metrics, cells = self._map(lab, whole)
        for row in rows + metrics:
            row |= {"intervention": self.name, "split": "fit", "text": labels[row["token"]]}

        total = estimate(self._measure_windows(lab, [whole]), "effect")
        window = None
        if wording.sign(total) > 0:

            def shares(windows: Sequence[Window]) -> list[float]:
                sums = np.zeros(len(windows))
                for row in self._measure_windows(lab, windows):
                    sums[row["index"]] += row["effect"]
                return list(sums / total["n"] / total["value"])

            window = smallest_window(cells / total["value"], shares, self.keep)

        confirmed = self._confirm(lab, {"whole": whole} | ({"window": window} if window else {}))
        summary = summarize(confirmed, effects.METRICS, ["intervention", "view", "site", "edit"])
        if window is None:
            cause = f"is {wording.DONOR_DIRECTIONS[-1]}" if wording.sign(total) else "may be zero"
            finding = f"No site is named: on the fit split, the whole span's effect, {with_interval(total)}, {cause}."
        else:
            finding, kept = self._describe(window, labels, layers, summary, confirmed)
            finding += _format_map(rows, labels, cells.size)
            summary.append(kept)
        if misaligned_count := trial.left_out[_MISALIGNED]:
            finding += f" Left out: {misaligned_count} examples {_MISALIGNED}."
        title = f"Transplant of {self.own_span(trial)!r}, one token and layer at a time"
        drawn = {self.name: partial(figures.token_map, self.name, title, "effect", labels, layers, window)}
        if self.screen is not None:
            drawn[f"{self.name}_screen"] = partial(
                figures.token_map, self.name, title, "gradient_estimate", labels, layers, None
            )
        return Result(summary + metrics, confirmed + rows, [finding + wording.never_answers(confirmed)], drawn)

    def _map(self, lab: Lab, whole: Window) -> tuple[list[Row], list[Row], np.ndarray]:
        layers = lab.trial.blueprint.architecture.layers(self.layers)
        cells = np.zeros((len(whole.tokens), len(whole.layers)))
        chosen = [(token, depth) for depth, token in product(whole.layers, whole.tokens)]
        metrics = []
        if self.screen is not None:
            cells = self._screen(lab, whole)
            chosen = sorted(chosen, key=lambda cell: -abs(cells[cell]))[: self.screen]
            count = sum(len(item.questions) for item in lab.trial.fit)
            for (token, depth), value in np.ndenumerate(cells):
                guess = exactly("gradient_estimate", value, count)
                metrics.append(guess | {"token": token, "layer": layers[depth]})
        windows = [Window(range(token, token + 1), range(depth, depth + 1)) for token, depth in chosen]
        rows = self._measure_windows(lab, windows)
        for row in rows:
            token, depth = chosen[row.pop("index")]
            row |= {"token": token, "layer": layers[depth]}
        measured = summarize(rows, ["effect"], ["token", "layer"])
        for row in measured:
            cells[row["token"], layers.index(row["layer"])] = row["value"]
        return rows, metrics + measured, cells

    def _screen(self, lab: Lab, whole: Window) -> np.ndarray:
        layers = list(lab.trial.blueprint.architecture.layers(self.layers))
        totals = np.zeros((len(whole.tokens), len(layers)))
        for batch in lab.batches(lab.trial.fit, f"{self.name}: screen"):
            viewed = batch.cache.under(*lab.trial.viewed())
            slopes = lab.lm.estimate(viewed, self._transplant(lab, batch, whole), batch.queries).cpu()
            for slope, positions in zip(slopes, batch.cache.positions(self.own_span(lab.trial)), strict=True):
                totals[: len(positions)] -= slope[layers][:, positions].T.numpy()  # the donor's answer comes second
        return totals / sum(len(item.questions) for item in lab.trial.fit)

    def _measure_windows(self, lab: Lab, windows: Sequence[Window]) -> list[Row]:
        """On the fit split."""

        def work(batch: Batch) -> list[Row]:
            variants = (
                ({"edit": MAIN, "index": index}, self._transplant(lab, batch, window))
                for index, window in enumerate(windows)
            )
            return matching(effects.compare(lab, batch, variants, MAIN), edit=MAIN)

        return lab.rows(lab.trial.fit, f"{self.name}: {len(windows)} windows", work)

    def _confirm(self, lab: Lab, sites: dict[str, Window]) -> list[Row]:
        def variants(batch: Batch) -> Iterator[tuple[Row, Cache]]:
            for site, window in sites.items():
                own, theirs, layers = self._select(lab, batch, window)
                for conditions, cache in self.with_controls(lab, batch, own, theirs, layers):
                    yield conditions | {"site": site}, cache

        return effects.on_test_split(lab, self.name, variants, MAIN)

    def _select(self, lab: Lab, batch: Batch, window: Window) -> tuple[At, At, tuple[int, ...]]:
        span, tokens = self.own_span(lab.trial), slice(window.tokens.start, window.tokens.stop)
        own = At([positions[tokens] for positions in batch.cache.positions(span)])
        theirs = At([positions[tokens] for positions in batch.donor.positions(self.donor_span or span)])
        return (
            own,
            theirs,
            lab.trial.blueprint.architecture.layers(self.layers)[window.layers.start : window.layers.stop],
        )

    def _transplant(self, lab: Lab, batch: Batch, window: Window) -> Cache:
        own, theirs, layers = self._select(lab, batch, window)
        return batch.cache.transplant(batch.donor, own, donor_span=theirs, **self.settings(layers))

    def _token_labels(self, trial: Trial) -> list[str]:
        """The most common token at each place, starred where examples differ."""
        spans = [[item.prompt.ids[at] for at in item.prompt.positions(self.own_span(trial))] for item in trial.fit]
        labels = []
        for ids in zip(*spans, strict=True):
            counts = Counter(ids)
            (text,) = trial.blueprint.tokenizer.token_texts([counts.most_common(1)[0][0]])
            labels.append(f"{text}*" if len(counts) > 1 else text)
        return labels

    def _describe(
        self, window: Window, labels: list[str], layers: tuple[int, ...], summary: list[Row], rows: list[Row]
    ) -> tuple[str, Row]:
        inside, everywhere = (matching(rows, edit=MAIN, site=site) for site in ("window", "whole"))
        pairs = [row | {"whole_effect": other["effect"]} for row, other in zip(inside, everywhere, strict=True)]
        share: Row = share_of(pairs, "effect", "whole_effect") | {"metric": "share_kept"}
        chosen = layers[window.layers.start : window.layers.stop]
        site = {
            "tokens": wording.listed(window.tokens),
            "layers": wording.listed(chosen),
            "text": "".join(labels[token] for token in window.tokens),
        }
        keeps = f"it keeps {with_interval(share)} of the whole span's effect"
        if share["low"] is None or estimate(everywhere, "effect")["value"] <= 0:
            outcome = "the whole span's effect is not found again, so nothing is confirmed"
        elif share["low"] >= self.keep:
            outcome = f"{keeps}, which confirms it"
        elif share["high"] >= self.keep:
            outcome = f"{keeps}, which neither shows nor rules out the {self.keep:.0%} that it was chosen for"
        else:
            outcome = f"{keeps}, short of the {self.keep:.0%} that it was chosen for"
        finding = (
            f"The site is {wording.numbered('token', window.tokens)} of the span ({site['text']!r}) "
            f"in {wording.numbered('layer', chosen)}. On held-out examples {outcome}. "
            + wording.verdict(summary, MAIN, wording.DONOR_DIRECTIONS, site="window")
        )
        return finding, share | {"intervention": self.name} | site


def _format_map(rows: Sequence[Row], labels: Sequence[str], cell_count: int) -> str:
    """One window may span several separate sites, so the strongest measured cells are named too."""

    def describe(cell: Row) -> str:
        name = f"{labels[cell['token']]!r} (token {cell['token']}) in layer {cell['layer']}"
        return f"{name}, {abs(cell['value']):.2f} {'away from' if cell['value'] < 0 else 'towards'} the donor"

    text = wording.format_strongest_cells(rows, MAIN, ["token", "layer"], cell_count, describe)
    has_stars = any(label.endswith("*") for label in labels)
    return f"{text} A star marks a token that varies between examples." if has_stars else text
