"""report.html: one page that needs no network, in which users' text is always escaped."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvlab.analysis.metrics import Row
from kvlab.reporting.tables import Table, tables, verdict

if TYPE_CHECKING:
    from kvlab.reporting.result import Result

_TEMPLATES = Environment(
    loader=PackageLoader("kvlab.reporting", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters["base64"] = lambda content: b64encode(content).decode()
_SAMPLE_COLUMNS = (
    *("reader", "intervention", "view", "edit", "strength", "site", "closure", "kind", "phase"),
    *("example", "turn"),
    *("question", "answer", "donor_answer", "first_token", "reply", "gar", "chosen", "evidence", "report"),
)
_SAMPLES_PER_CONDITION = 3
_MOST_SAMPLES = 60


class StudySection(NamedTuple):
    """What a study found on one model."""

    model: str
    claims: list[Row]
    tables: list[Table]
    pictures: dict[str, bytes]
    runs: list[dict[str, Any]]
    metrics: list[Row]


def study_report(title: str, paper: str, sections: Sequence[StudySection]) -> str:
    return _TEMPLATES.get_template("study.jinja").render(title=title, paper=paper, sections=sections, verdict=verdict)


def comparison(title: str, shown: Sequence[Table], pictures: Mapping[str, bytes]) -> str:
    return _TEMPLATES.get_template("comparison.jinja").render(title=title, tables=shown, pictures=pictures)


def summary(result: "Result", pictures: Mapping[str, bytes]) -> str:
    return _TEMPLATES.get_template("summary.jinja").render(_content(result, pictures))


def report(title: str, result: "Result", pictures: Mapping[str, bytes], provenance: Mapping[str, Any]) -> str:
    spans = list(dict.fromkeys(result.prompt.spans)) if result.prompt else []
    return _TEMPLATES.get_template("report.jinja").render(
        _content(result, pictures),
        title=title,
        measured={row["metric"] for row in result.metrics},
        prompt=result.prompt,
        hues={span: round(index * 137.5) % 360 for index, span in enumerate(spans)},
        samples=_samples(result.rows, result.prompt.name if result.prompt else ""),
        provenance={key: value for key, value in provenance.items() if key not in ("versions", "training")}
        | provenance["versions"],
    )


def _content(result: "Result", pictures: Mapping[str, bytes]) -> dict[str, Any]:
    return {"findings": result.findings, "tables": tables(result.metrics), "pictures": pictures}


def _samples(rows: Sequence[Row], first: str) -> Table:
    """The first few questions of each condition, not picked for their outcome."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.get("example") != first):
        if not {"layer", "crossed"} & set(row) and row.get("outcome") in (
            None,
            "other",
        ):  # routing has a row for each outcome
            groups.setdefault(
                tuple(row.get(key) for key in _SAMPLE_COLUMNS[: _SAMPLE_COLUMNS.index("example")]), []
            ).append(row)
    chosen = [row for group in groups.values() for row in group[:_SAMPLES_PER_CONDITION]][:_MOST_SAMPLES]
    header = [column for column in _SAMPLE_COLUMNS if any(column in row for row in chosen)]
    return Table("Sample answers", header, [[_cell(row.get(column, "")) for column in header] for row in chosen])


def _cell(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
