"""How well a layer's residuals predict a yes-or-no outcome, in episodes that the probe was not fitted on."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import StratifiedGroupKFold
from threadpoolctl import threadpool_limits

FOLDS = 5
_COMPONENTS = 50
_SAMPLES_PER_COMPONENT = 4
SHRINKAGE = 0.2


def discriminants(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[label sets, size]: PCA, then shrinkage LDA, of `features` [episodes, questions, size] for each of `labels`
    [episodes, questions, label sets]. What only tells the questions apart is taken out first.

    For two classes, shrinkage LDA points the same way as ridge regression, which fits all label sets at once.
    """
    is_constant = not np.ptp(features, axis=0).any()
    features, labels = (each.reshape(-1, each.shape[-1]) for each in (features - features.mean(axis=0), labels))
    if is_constant:
        return np.zeros((labels.shape[1], features.shape[1]))
    count = max(1, min(_COMPONENTS, len(features) // _SAMPLES_PER_COMPONENT, features.shape[1]))
    pca = PCA(count, random_state=0)
    reduced = pca.fit_transform(features)
    penalty = len(features) * SHRINKAGE / (1 - SHRINKAGE) * reduced.var(axis=0).mean()
    return Ridge(penalty).fit(reduced, labels.astype(reduced.dtype)).coef_.reshape(-1, count) @ pca.components_


def why_no_probe(labels: np.ndarray) -> str | None:
    """`labels` is [episodes, questions]."""
    if not len(labels):
        return "no episode is closed at the last turn"
    if labels.all() or not labels.any():
        return f"one class only: every outcome is a {'success' if labels.all() else 'failure'}"
    mixed = labels[:, _pairs(labels) > 0]
    if (rarer := min(int(side.any(axis=1).sum()) for side in (mixed, ~mixed))) < FOLDS:
        return f"the rarer outcome of a question is in only {rarer} of {len(labels)} episodes"
    return None


@dataclass(frozen=True)
class Decoding:
    by_fold: np.ndarray  # [layers, folds]: the AUC
    null: np.ndarray  # [layers, permutations]: the mean AUC with the outcomes shuffled between episodes

    @property
    def auc(self) -> np.ndarray:
        return self.by_fold.mean(axis=1)

    @property
    def peak(self) -> int:
        return int(self.auc.argmax())

    def p_value(self, layer: int) -> float:
        """Against each shuffle's best layer, which allows for having tried them all."""
        return float((1 + (self.null.max(axis=0) >= self.auc[layer] - 1e-9).sum()) / (1 + self.null.shape[1]))

    @property
    def onset(self) -> int | None:
        return next((layer for layer in range(len(self.auc)) if self.p_value(layer) < 0.05), None)


@threadpool_limits.wrap(limits=1, user_api="blas")  # on these many small fits, threads cost up to seven times as much
def decode(features: np.ndarray, labels: np.ndarray, permutations: int, seed: int) -> Decoding:
    """`features` is [episodes, questions, layers, size]. Each fold has its own PCA and AUC: pooling biases it low."""
    owners, random = np.arange(len(labels)).repeat(labels.shape[1]), np.random.default_rng(seed)
    mixed = (_pairs(labels) > 0)[None].repeat(len(labels), axis=0)
    splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=seed)
    splits = splitter.split(labels[mixed], labels[mixed], owners[mixed.ravel()])
    folds = [np.isin(np.arange(len(labels)), owners[mixed.ravel()][test]) for _, test in splits]
    orders = np.tile(np.arange(len(labels)), (1 + permutations, 1))
    for fold in folds:  # whole episodes swap their outcomes, and each fold keeps its share of them
        orders[1:, fold] = random.permuted(orders[1:, fold], axis=1)
    outcomes, layers = labels[orders].transpose(1, 2, 0), features.transpose(2, 0, 1, 3)
    aucs = [
        [_auc(states[fold] @ discriminants(states[~fold], outcomes[~fold]).T, outcomes[fold]) for states in layers]
        for fold in folds
        if _pairs(labels[fold]).any()
    ]
    stacked = np.stack(aucs, axis=1)
    return Decoding(stacked[:, :, 0], stacked[:, :, 1:].mean(axis=1))


def _pairs(labels: np.ndarray) -> np.ndarray:
    return labels.sum(axis=0) * (~labels).sum(axis=0)


def _auc(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each label set. Only answers to one question are compared, or knowing the hard ones would count."""
    ranks = rankdata(np.round(scores / (np.abs(scores).max(axis=0) + 1e-30), 5), axis=0)  # equal features must tie
    hits = labels.sum(axis=0)
    return ((ranks * labels).sum(axis=0) - hits * (hits + 1) / 2).sum(axis=0) / _pairs(labels).sum(axis=0)
