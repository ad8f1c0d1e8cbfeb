"""Read an edit beside its controls and the unedited cache, and pair their effects question by question."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from kvlab.analysis.metrics import Row
from kvlab.engine.cache import Cache
from kvlab.engine.scoring import Scores
from kvlab.interventions.trial import Batch, Lab
from kvlab.tasks.examples import fingerprint

UNEDITED = "none"
METRICS = ("donor_following", "own_answer", "prefers_donor", "effect", "effect_less_control")


def compare(lab: Lab, batch: Batch, variants: Iterable[tuple[Row, Cache]], main: str) -> list[Row]:
    """One row for each question and variant. A variant names its `edit`, and `main` comes before its controls.

    The effect is the change in the donor answer's lead over the own answer, in nats; with no donor, the change in the
    own answer's log-probability.
    """
    viewed = lab.trial.viewed()
    waiting: deque[Row] = deque()  # labels only: a recomputed variant holds a whole cache

    def caches() -> Iterator[Cache]:
        for conditions, cache in chain([({"edit": UNEDITED}, batch.cache)], variants):
            waiting.append(conditions)
            yield cache.under(*viewed)

    rows: list[Row] = []
    before: list[float] = []
    main_effects: list[float] = []
    for scores in lab.lm.score_many(caches(), batch.queries):
        conditions, now = waiting.popleft(), _measure(scores)
        before = before or now
        effects = [after - start for after, start in zip(now, before, strict=True)]
        main_effects = effects if conditions["edit"] == main else main_effects
        for index, row in enumerate(_outcomes(lab, batch, scores)):
            if conditions["edit"] != UNEDITED:
                row["effect"] = effects[index]
            if conditions["edit"] not in (UNEDITED, main):
                row["effect_less_control"] = main_effects[index] - effects[index]
            rows.append(row | conditions)
    return rows


def on_test_split(
    lab: Lab, name: str, variants_of: Callable[[Batch], Iterable[tuple[Row, Cache]]], main: str
) -> list[Row]:
    """The rows of every test example: the real edit's first, and the unedited ones last."""
    found = lab.rows(lab.trial.test, name, lambda batch: compare(lab, batch, variants_of(batch), main))
    rows = [row | {"intervention": name} for row in found]
    return sorted(rows, key=lambda row: (row["edit"] != main, row["edit"] == UNEDITED))


def random_like(direction: Tensor, seed: int, name: object, count: int = 1) -> Tensor:
    """[count, ...]: random directions that are as long as this one in every layer and head."""
    generator = torch.Generator().manual_seed(seed + int(fingerprint(name)[:8], 16))
    random = torch.randn(count, *direction.shape, generator=generator).to(direction.device)
    return torch.nn.functional.normalize(random, dim=-1) * direction.norm(dim=-1, keepdim=True)


def _measure(scores: Scores) -> list[float]:
    logprobs = scores.logprobs
    return (logprobs[:, 1] - logprobs[:, 0] if logprobs.shape[1] > 1 else logprobs[:, 0]).tolist()


def _outcomes(lab: Lab, batch: Batch, scores: Scores) -> Iterator[Row]:
    tops = lab.trial.blueprint.tokenizer.token_texts(scores.top.tolist())
    columns = zip(batch.labels, batch.asked, scores.greedy.tolist(), scores.logprobs.tolist(), tops, strict=True)
    for labels, (_, question), greedy, logprobs, top in columns:
        row = labels | {"view": lab.trial.view, "first_token": top, "own_answer": greedy[0]}
        if len(greedy) > 1:
            row |= {
                "donor_answer": question.donor_answer,
                "donor_following": greedy[1],
                "prefers_donor": logprobs[1] > logprobs[0],
            }
        yield row
