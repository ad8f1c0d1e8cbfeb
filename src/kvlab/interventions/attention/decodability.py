"""Can a linear probe tell, before a reply begins, whether it will succeed?"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvlab.analysis.decoding import Decoding, decode, why_no_probe
from kvlab.analysis.intervals import FRACTION
from kvlab.analysis.metrics import Row, estimate, exactly, grouped, matching
from kvlab.engine.model import LanguageModel
from kvlab.interventions.attention.masks import AFTER
from kvlab.interventions.attention.outcomes import ANSWER


def mean_embeddings(lm: LanguageModel, ids: Sequence[Sequence[int]], window: int) -> Tensor:
    """[episodes, hidden]: the words of each conversation's last window, in no order."""
    return torch.stack(
        [lm.base.embed(torch.tensor(each[-window:], device=lm.device)).float().mean(0) for each in ids]
    ).cpu()


def summary(rows: Sequence[Row], stream: Tensor, words: Tensor, permutations: int, seed: int) -> Iterator[Row]:
    """`rows` are those of one mask. `stream` [episodes, samples, layers, hidden] and `words` are in their order."""
    first_turn, last_turn = (pick(row["turn"] for row in rows) for pick in (min, max))
    scored = matching(rows, kind=ANSWER) or [row for row in rows if "violation" in row]
    episodes = list(grouped(matching(scored, turn=last_turn), ["example"]).values())
    closed = [index for index, each in enumerate(episodes) if all(row["phase"] == AFTER for row in each)]
    labels = np.array([[_succeeds(row) for row in each] for each in episodes])
    latest = {_subject(row): _succeeds(row) for row in scored if row["turn"] < last_turn}
    earlier = np.array([[latest.get(_subject(row), 0.5) for row in each] for each in episodes], dtype=float)
    labels, count = labels[closed], len(closed)
    if reason := why_no_probe(labels):
        yield estimate([], "peak_auc") | {"reason": reason}
        return
    found = decode(stream[closed].float().numpy(), labels, permutations, seed)
    bags = decode(words[closed, None, None].expand(-1, labels.shape[1], -1, -1).numpy(), labels, 0, seed)
    yield from (_auc(found, layer, "probe_auc", labels) | {"layer": layer} for layer in range(len(found.auc)))
    yield _auc(found, found.peak, "peak_auc", labels)
    yield _auc(found, 0, "embedding_auc", labels)
    yield _auc(bags, 0, "mean_embedding_auc", labels)
    yield _auc(decode(earlier[closed, :, None, None], labels, 0, seed), 0, "previous_outcome_auc", labels)
    first, final = (estimate(matching(rows, turn=turn), "gar")["value"] for turn in (first_turn, last_turn))
    figures = {
        "shuffled_auc": found.null[found.peak].mean(),
        "shuffled_peak_auc": np.quantile(found.null.max(axis=0), 0.95),
        "peak_p": found.p_value(found.peak),
        "peak_layer": found.peak,
        "onset_layer": found.onset,
    }
    for name, chance in {"gap": 0.5, "gap_less_chance": found.null.max(axis=0).mean()}.items():
        figures[name] = 2 * (found.auc[found.peak] - chance) - final / first if first and final is not None else None
    yield from (exactly(name, value, labels.size) | {"units": count} for name, value in figures.items())


def _succeeds(row: Row) -> bool:
    return row["right"] if "right" in row else not row["violation"]


def _subject(row: Row) -> tuple[str, str | None]:
    return row["example"], row.get("answer")


def _auc(found: Decoding, layer: int, name: str, labels: np.ndarray) -> Row:
    """The interval is the t interval over folds."""
    rows = [{"unit": fold, name: float(auc)} for fold, auc in enumerate(found.by_fold[layer])]
    value_range = FRACTION._replace(is_discrete=not np.ptp(found.by_fold[layer]))  # equal folds would give zero width
    return estimate(rows, name, value_range) | {"n": labels.size, "units": len(labels)}
