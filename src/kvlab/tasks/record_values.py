"""Convert the values of JSON, pandas and datasets records to the text that the user wrote."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kvlab.errors import KvlabError

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_INTEGER = re.compile(r"-?\d+")


class FloatText(str):
    """The text of a Python float, whose original spelling is lost."""


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NA or NaT."""
    return value is None or (pd.api.types.is_scalar(value) and bool(pd.isna(value)))


def is_nested(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str)


def format_value(value: Any) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return json.dumps(bool(value))
    if isinstance(value, float | np.floating):
        return FloatText(value)
    return str(value).replace("\r\n", "\n").rstrip()


def decode_class_labels(source: Any) -> Any:
    """Return the rows of a Hugging Face dataset with names in place of `ClassLabel` indices, or else `source`."""
    features = getattr(source, "features", None)
    if not isinstance(features, Mapping):
        return source
    labels = {name: feature for name, feature in features.items() if hasattr(feature, "int2str")}
    return [
        row | {name: None if row[name] in (None, -1) else label.int2str(row[name]) for name, label in labels.items()}
        for row in source.with_format(None)
    ]


def restore_integers(records: Sequence[tuple[str, dict[str, str]]], name: str) -> None:
    """Undo, in the fields `name` and `donor_<name>`, pandas' conversion of a column with a gap from 7 to 7.0.

    Raises:
        KvlabError: If a Python float may stand for either spelling.
    """
    keys = (name, f"donor_{name}")
    texts = [fields[key] for _, fields in records for key in keys if fields.get(key)]
    are_all_whole = all(_INTEGER.fullmatch(text) or _WHOLE_FLOAT.fullmatch(text) for text in texts)
    for key in keys:
        column = [fields.get(key, "") for _, fields in records]
        has_gap = "" in column and all(_WHOLE_FLOAT.fullmatch(text) for text in column if text)
        was_converted = has_gap and any(_INTEGER.fullmatch(text) for text in texts)
        for (location, fields), text in zip(records, column, strict=True):
            if _WHOLE_FLOAT.fullmatch(text) and (was_converted or isinstance(text, FloatText)):
                if not are_all_whole:
                    raise KvlabError(
                        f"{location}: the field {key!r} is a float that may stand for {text[:-2]} or {text}. "
                        "Give it as text, as with pandas.read_csv(..., dtype=str)."
                    )
                fields[key] = text.removesuffix(".0")
