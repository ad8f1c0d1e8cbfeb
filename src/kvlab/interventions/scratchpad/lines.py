"""A scratchpad's lines, with the true states before each, or as the model writes them."""

from collections.abc import Sequence
from itertools import accumulate

from kvlab.engine.cache import Cache
from kvlab.engine.model import LanguageModel
from kvlab.engine.trees import Query
from kvlab.tasks.examples import Question

_SPARE_TOKENS = 2  # a wrong state may be longer than the right one

type Steps = Sequence[Sequence[Question]]  # as many for each prompt


def own_states(lm: LanguageModel, cache: Cache, steps: Steps, right: Sequence[bool] | None = None) -> list[list[str]]:
    """What greedy decoding writes after each step's lead, up to the line end, with its own states before it.

    A model that is `right` at every step writes just the expected lines, so only the other prompts are generated.
    """
    if right is None:
        scores = next(lm.score_many([cache], [_expected(some) for some in steps]))
        right = scores.greedy.view(len(cache), -1).all(1).tolist()
    states = [[step.answer for step in some] for some in steps]
    if wrong := [row for row, is_right in enumerate(right) if not is_right]:
        for row, own in zip(wrong, _generated(lm, cache[wrong], [steps[row] for row in wrong]), strict=True):
            states[row] = list(own)
    return states


def _expected(steps: Sequence[Question]) -> list[Query]:
    before = accumulate((step.text + step.answer for step in steps), initial="")
    return [Query(lines + step.text, [step.answer]) for lines, step in zip(before, steps, strict=False)]


def _generated(lm: LanguageModel, cache: Cache, steps: Steps) -> list[tuple[str, ...]]:
    columns = []
    for number, column in enumerate(zip(*steps, strict=True)):
        longest = max(len(cache.tokenizer.continue_ids(cache.prompts[0], step.answer)[1]) for step in column)
        texts = lm.generate(cache, [step.text for step in column], max_new_tokens=longest + _SPARE_TOKENS)
        columns.append([text.partition("\n")[0] + "\n" for text in texts])
        if number + 1 < len(steps[0]):
            lines = [{f"own{number}": step.text + state} for step, state in zip(column, columns[-1], strict=True)]
            cache = lm.extend(cache, lines)
    return list(zip(*columns, strict=True))
