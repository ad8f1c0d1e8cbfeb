"""Does the answer follow a span's entries when they come from a donor?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from random import Random
from typing import Any

from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.engine.architecture import Indices
from kvlab.engine.cache import PARTS, Cache
from kvlab.errors import KvlabError, require_choice
from kvlab.interventions import effects, wording
from kvlab.interventions.base import Intervention
from kvlab.interventions.trial import Batch, Item, Lab, Trial
from kvlab.prompts.tokens import At, Span, Tokens, pair_up, through
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.tasks.base import Task
from kvlab.tasks.examples import Example

MAIN = "transplant"
EMPTY = "empty"
_UNRELATED_DRAWS = 32
_MISFITS_LISTED = 20


@dataclass(kw_only=True)
class Transplant(Intervention):
    """The controls are the cache's own entries, an unrelated example's, and a random step of equal norm."""

    donor_span: str | Sequence[str] | None = None
    layers: Indices = None
    kv_heads: Indices = None
    parts: str = "kv"
    recompute: bool = False
    empty_donor: bool = False  # one more control: the same span after a state with no content

    needs_donor = True

    def restated(self, example: Example, task: Task) -> Example:
        return replace(example, other_donors={EMPTY: task.emptied(example)}) if self.empty_donor else example

    def check(self, trial: Trial) -> None:
        trial.blueprint.architecture.layers(self.layers)
        trial.blueprint.architecture.kv_heads(self.kv_heads)
        require_choice("choice of parts", self.parts, PARTS)
        misfits = []
        for item in trial.items:
            assert item.donor is not None
            try:
                pair_up([item.prompt], self.own_span(trial), [item.donor], self.donor_span)
                for other in item.other_donors.values():
                    pair_up([item.prompt], self.own_span(trial), [other], None)
            except KvlabError as error:
                misfits.append((item.example.name, error))
        if misfits:
            others = "; ".join(name for name, _ in misfits[1:_MISFITS_LISTED])
            raise KvlabError(
                f"{misfits[0][1]}" + f" In all, {len(misfits)} examples fail, such as: {others}." * bool(others)
            )
        trial.require_visible(self.own_span(trial), unless=self.recompute)

    def measure(self, lab: Lab) -> Result:
        span = self.own_span(lab.trial)
        rows = effects.on_test_split(
            lab,
            self.name,
            lambda batch: self.with_controls(lab, batch, span, self.donor_span or span, self.layers),
            MAIN,
        )
        metrics = summarize(rows, effects.METRICS, ["intervention", "view", "role", "edit"])
        site = self.site_in_words(lab.trial, self.layers)
        findings = [
            f"With the donor's {site}, "
            + wording.against_unedited(metrics, row, "get the donor's answer")
            + wording.verdict(metrics, MAIN, wording.DONOR_DIRECTIONS, role=row["role"])
            + wording.never_answers(matching(rows, role=row["role"]))
            for row in matching(metrics, metric="donor_following", edit=MAIN)
        ]
        draw = partial(figures.effect_and_controls, self.name, f"Transplant of {site}")
        return Result(metrics, rows, findings, {self.name: draw})

    def donor_differs(self, trial: Trial, prompt: Tokens, donor: Tokens) -> bool:
        return self.donor_span is not None or super().donor_differs(trial, prompt, donor)

    def settings(self, layers: Indices) -> dict[str, Any]:
        return {"layers": layers, "kv_heads": self.kv_heads, "parts": self.parts, "recompute": self.recompute}

    def with_controls(
        self, lab: Lab, batch: Batch, span: Span, donor_span: Span, layers: Indices
    ) -> Iterator[tuple[Row, Cache]]:
        mine, settings = batch.cache, self.settings(layers)
        yield {"edit": MAIN}, mine.transplant(batch.donor, span, donor_span=donor_span, **settings)
        yield {"edit": "self"}, mine.transplant(mine, span, **settings)
        strangers = [stranger for item in batch.items if (stranger := self._unrelated(lab.trial, item))]
        if len(strangers) == len(batch.items):
            taken = zip(strangers, batch.items, mine.positions(span), strict=True)
            positions = At([self._matched(lab.trial, stranger, item, chosen) for stranger, item, chosen in taken])
            yield {"edit": "unrelated"}, mine.transplant(batch.write(strangers), span, donor_span=positions, **settings)
        if self.empty_donor:
            empty, own = batch.other_donor(EMPTY), self.own_span(lab.trial)
            places = zip(mine.positions(own), empty.positions(own), mine.positions(span), strict=True)
            positions = At([[theirs[whole.index(at)] for at in chosen] for whole, theirs, chosen in places])
            yield {"edit": EMPTY}, mine.transplant(empty, span, donor_span=positions, **settings)
        seed = Random(f"{self.seed} {batch.items[0].example.content_hash}").getrandbits(32)
        yield {"edit": "random"}, mine.add_noise(batch.donor, span, donor_span=donor_span, seed=seed, **settings)

    def _unrelated(self, trial: Trial, item: Item) -> Tokens | None:
        """A third prompt: if possible with neither the donor's answers nor this one's, and a span of equal length."""
        assert item.donor is not None
        span = self.own_span(trial)
        known = {through(item.prompt, span), through(item.donor, self.donor_span or span)}

        def misfit(other: Item) -> tuple[bool, bool, int]:
            answers = {question.answer for question in other.questions}
            return (
                any(question.donor_answer in answers for question in item.questions),
                any(question.answer in answers for question in item.questions),
                abs(len(other.prompt.positions(span)) - len(item.prompt.positions(span))),
            )

        random = Random(f"{self.seed} {item.example.content_hash}")
        drawn = random.sample(trial.test, min(_UNRELATED_DRAWS, len(trial.test)))
        others = [other for other in drawn if through(other.prompt, span) not in known]
        return min(others, key=misfit).prompt if others else None

    def _matched(self, trial: Trial, stranger: Tokens, item: Item, chosen: list[int]) -> list[int]:
        """The stranger's tokens at the same places in the span, starting over if its span is shorter."""
        span = self.own_span(trial)
        own = item.prompt.positions(span)
        theirs = dict(zip(own, islice(cycle(stranger.positions(span)), len(own)), strict=True))
        return [theirs[position] for position in chosen]
