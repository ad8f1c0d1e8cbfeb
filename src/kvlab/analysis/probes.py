"""Linear probes, scored only on units that they were not fitted on."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

FOLDS = 10
_PENALTY = 0.1  # for each standardized feature


def ridge_probe(size: int) -> Pipeline:
    return make_pipeline(StandardScaler(), RidgeClassifier(alpha=_PENALTY * size))


def held_out_predictions(features: np.ndarray, labels: Sequence[str], units: Sequence[str]) -> list[str]:
    probe = ridge_probe(features.shape[1])
    return cross_val_predict(probe, features, labels, groups=units, cv=GroupKFold(FOLDS)).tolist()
