"""Flat records of text, from JSON Lines, CSV, TSV or Python. Values keep their spelling."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import pandas as pd

from kvlab.errors import KvlabError, format_names
from kvlab.tasks.record_values import decode_class_labels, format_value, is_nested, restore_integers

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_MAX_HEADER_LENGTH = 1_000_000  # characters
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')
_BARE_QUOTE = re.compile(r'(?<![^\t\n])"')
_STRAY_SPACE = re.compile(r"^ (?! )")  # two or more are indentation
_MAX_FILE_BYTES = 2 * 10**9
_MAX_FIELDS = 10_000
_MAX_CELL_LENGTH = 10_000_000  # characters
csv.field_size_limit(2**30)


class Record(NamedTuple):
    place: str  # for errors
    fields: dict[str, str]


def field_name(name: object) -> str:
    """Names match whatever their letter case, and with spaces for underscores."""
    return "_".join(str(name).casefold().split())


def single_spaced(record: Record) -> Record:
    """Accents are composed too, as a model writes them."""
    return Record(
        record.place, {name: normalize("NFC", " ".join(text.split())) for name, text in record.fields.items()}
    )


def read_records(
    source: str | Path | pd.DataFrame | Iterable[Mapping[str, Any]], required: Sequence[str], filled: bool = True
) -> list[Record]:
    """Every record has the `required` fields and, if `filled`, text in them."""
    if isinstance(source, str | Path) and (path := Path(source).expanduser()).suffix.lower() not in _JSON_SUFFIXES:
        records = _some(list(_table(path.name, read_text(path), required)))
    else:
        records = [_record(*each) for each in read_objects(source)]
    for name in required:
        restore_integers(records, name)
    for place, fields in records:
        for name, text in fields.items():
            check_length(place, name, text)
            fields[name] = str(text)
        for name in required:
            if name not in fields:
                raise KvlabError(f"{place}: the field {name!r} is missing. It has: {format_names(fields)}.")
            if filled and not fields[name].strip():
                raise KvlabError(f"{place}: the field {name!r} is empty. Fill it in, or delete the row.")
    return records


def read_objects(source: str | Path | pd.DataFrame | Iterable[Mapping[str, Any]]) -> list[tuple[str, Any]]:
    """The lines of a JSON Lines file, or the items given, each with its place."""
    if isinstance(source, str | Path):
        return _some(list(_json_lines(Path(source).name, read_text(Path(source).expanduser()))))
    if isinstance(source, pd.DataFrame):
        _check_field_names("The DataFrame", list(map(field_name, source.columns)))
        source = source.astype(object).to_dict("records")
    return _some([(f"Record {number}", item) for number, item in enumerate(decode_class_labels(source), 1)])


def check_length(location: str, name: str, text: str) -> None:
    if len(text) > _MAX_CELL_LENGTH:
        raise KvlabError(
            f"{location}: {name!r} has {len(text):,} characters, but the limit is {_MAX_CELL_LENGTH:,}. Shorten it."
        )


def _check_field_names(location: str, names: Sequence[str]) -> None:
    if len(names) > _MAX_FIELDS:
        raise KvlabError(f"{location} has {len(names):,} columns, but the limit is {_MAX_FIELDS:,}. Drop unused ones.")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise KvlabError(f"{location}: two fields are named {repeated[0]!r}. Rename one.")


def _some(records: list[Any]) -> list[Any]:
    if not records:
        raise KvlabError("The data holds no records. Add one for each example.")
    return records


def read_text(path: Path) -> str:
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise KvlabError(f"{path} has {size / 1e9:.1f} GB, but the limit is {_MAX_FILE_BYTES / 1e9:.0f}. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise KvlabError(f"{path} can't be read ({error.strerror}). Check task.path.") from error
    except UnicodeDecodeError:
        text = "\0"
    if not text.strip():
        raise KvlabError(f"{path} is empty. Add a record for each example.")
    if "\0" in text:
        raise KvlabError(
            f"{path} is not UTF-8 text, or holds NUL characters. Save it as 'CSV UTF-8', or as JSON Lines in UTF-8."
        )
    return text


def _json_lines(name: str, text: str) -> Iterator[tuple[str, Any]]:
    if text.lstrip().startswith("["):
        raise KvlabError(f"{name} is a JSON array. Save it as JSON Lines: one object on each line, with no brackets.")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                item = json.loads(line, parse_int=str, parse_float=str, parse_constant=_parse_constant)
            except RecursionError:
                raise KvlabError(f"{name}, line {number}: the JSON is nested too deeply. Flatten it.") from None
            except json.JSONDecodeError as error:
                raise KvlabError(
                    f"{name}, line {number}: {error.msg}. Put one whole JSON object on each line."
                ) from error
            yield f"{name}, line {number}", item


def _parse_constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _table(name: str, text: str, required: Sequence[str]) -> Iterator[Record]:
    """The header is the line that names the most required columns, which also settles the separator."""
    lines = text.split("\n")
    readings = [
        (
            number,
            separator,
            [
                field_name(cell)
                for cell in next(_cells(line[:_MAX_HEADER_LENGTH], separator, skipinitialspace=True), [])
            ],
        )
        for number, line in enumerate(lines[:_HEADER_WITHIN], 1)
        for separator in _SEPARATORS
    ]
    start, separator, header = max(readings, key=lambda reading: len(set(required) & set(reading[2])))
    if len(header) > _MAX_FIELDS or len(lines[start - 1]) > _MAX_HEADER_LENGTH:
        raise KvlabError(
            f"{name}: the header is past the limit of {_MAX_FIELDS:,} columns or {_MAX_HEADER_LENGTH:,} characters. "
            "Drop unused columns."
        )
    if missing := [column for column in required if column not in header]:
        raise KvlabError(f"{name}: the column {missing[0]!r} is missing. Line {start} has: {format_names(header)}.")
    _check_field_names(name, header)

    body = "\n".join(lines[start:])
    # Spreadsheets quote the cells of a TSV, and scripts that join with tabs don't.
    quoting = (
        csv.QUOTE_NONE if separator == "\t" and _BARE_QUOTE.search(_QUOTED_CELL.sub("", body)) else csv.QUOTE_MINIMAL
    )
    is_spaced = f"{separator} " in lines[start - 1]  # otherwise a cell's first spaces are indentation
    rows = _cells(body, separator, strict=True, quoting=quoting, skipinitialspace=is_spaced)
    line, required_width = start + 1, 1 + max(map(header.index, required))
    try:
        for cells in rows:
            place, row_lines = f"{name}, line {line}", lines[line - 1 : start + rows.line_num]
            line = start + rows.line_num + 1
            if separator == "\t" and _are_separate_rows(row_lines, required_width):
                raise KvlabError(
                    f'{place}: a " opens a cell that runs to line {line - 1}, but each of those lines is also a whole '
                    'row. If the " is text, quote that cell and double the " inside it; or else save the file as CSV.'
                )
            if any(cell.strip() for cell in cells[len(header) :]):
                raise KvlabError(f"{place}: more cells than columns. Put quotes around text that holds {separator!r}.")
            if any(cell.strip() for cell in cells) and [field_name(cell) for cell in cells] != header:
                padded = zip(header, cells + [""] * len(header), strict=False)
                yield Record(place, {column: _STRAY_SPACE.sub("", cell).rstrip() for column, cell in padded if column})
    except csv.Error as error:
        raise KvlabError(f'{name}, line {line}: {error}. Quote the whole cell, and double each " inside it.') from error


def _are_separate_rows(lines: Sequence[str], width: int) -> bool:
    """Return whether one TSV row of several `lines` could also be read as one row of `width` cells for each."""
    filled_lines = [line for line in lines if line.strip()]
    return len(filled_lines) > 1 and all(line.count("\t") >= max(1, width - 1) for line in filled_lines)


def _cells(text: str, separator: str, **dialect: Any) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, **dialect)


def _record(place: str, item: Any) -> Record:
    if not isinstance(item, Mapping):
        raise KvlabError(f"{place}: a record must be one flat object of named fields, not a {type(item).__name__}.")
    fields, names = {}, list(map(field_name, item))
    _check_field_names(place, names)
    for name, value in zip(names, item.values(), strict=True):
        if not is_nested(value):  # a nested extra, such as metadata, is skipped; a required one is reported as missing
            fields[name] = format_value(value)
        elif name.startswith("donor_") or name in ("answer_prefix", "split"):
            raise KvlabError(f"{place}: the field {name!r} must be text, not a {type(value).__name__}.")
    return Record(place, fields)
