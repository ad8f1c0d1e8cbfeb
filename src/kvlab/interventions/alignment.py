"""Select the examples whose spans can be compared token by token."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from kvlab.interventions.trial import Trial
from kvlab.prompts.answer_matching import is_inside_word
from kvlab.tasks.examples import Example

type SpanNames = str | Sequence[str]


class _TokenLayout(NamedTuple):
    owners: tuple[str, ...]  # each token's innermost span
    continues_word: tuple[bool, ...]
    first_difference: int  # the index of the first token that differs in the donor, or -1


def select_aligned(
    trial: Trial, span: SpanNames, donor_span: SpanNames | None, splits: Sequence[Sequence[Example]]
) -> list[list[Example]]:
    """Return, for each of `splits`, the examples with the token layout of `span` that is most common in all of them.

    An example with no donor is kept, so that it is counted out for that reason.
    """
    layouts = [[_compute_layout(trial, span, donor_span, example) for example in examples] for examples in splits]
    counts = [Counter(filter(None, split_layouts)) for split_layouts in layouts]
    totals = sum(counts, Counter())
    selected = max(
        totals, key=lambda layout: (all(count[layout] for count in counts), totals[layout], layout), default=None
    )
    return [
        [example for example, layout in zip(examples, split_layouts, strict=True) if layout in (None, selected)]
        for examples, split_layouts in zip(splits, layouts, strict=True)
    ]


def _compute_layout(
    trial: Trial, span: SpanNames, donor_span: SpanNames | None, example: Example
) -> _TokenLayout | None:
    if example.donor is None:
        return None
    tokenizer = trial.blueprint.tokenizer
    prompt = tokenizer.encode(trial.task.prompt(example.spans), example.name)
    donor = tokenizer.encode(trial.task.prompt(example.donor), f"The donor of {example.name}")
    positions = prompt.positions(span)
    ids = [prompt.ids[position] for position in positions]
    donor_ids = [donor.ids[position] for position in donor.positions(donor_span or span)]
    pairs = pairwise(tokenizer.token_texts(ids))
    return _TokenLayout(
        tuple(prompt.owners[position] for position in positions),
        tuple(is_inside_word(left + right, len(left)) for left, right in pairs),
        next((index for index, pair in enumerate(zip(ids, donor_ids, strict=False)) if pair[0] != pair[1]), -1),
    )
