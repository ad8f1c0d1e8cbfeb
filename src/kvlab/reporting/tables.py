"""Metric rows as tables for people: one line for each condition, one column for each metric."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from kvlab.analysis.metrics import ESTIMATE, Row, grouped

_PIPED_WIDTH = 200
_COUNTS = ("left_out", "funnel", "dialogues")
_OWN_TABLES = {  # for metrics whose conditions or n differ from the rest of their intervention's
    **{name: name.replace("_", " ") for name in (*_COUNTS, "share_kept", "paired_accuracy", "matches_generation")},
    **dict.fromkeys(["wording_accuracy", "wording_flip_rate"], "by wording"),
    **dict.fromkeys(["quotes_own", "quotes_donor", "prefers_donor_text"], "read-back check"),
    **dict.fromkeys(["prefix_kept", "prefix_right"], "prefixes"),
    "says_context": "by evidence",
    "move_swap_selectivity": "move swap",
    "conflict_selectivity": "conflicting continuation",
    **dict.fromkeys(["recall_if_repeated", "violation_if_repeated"], "where a visible reply holds the word"),
    "violation_if_not_repeated": "where no visible reply holds the word",
    **dict.fromkeys(["listed", "cut_short"], "all facts at once"),
    "listed_if_repeated": "all facts at once, where a visible reply holds the word",
    **{f"{main}_less_{other}": f"less {other}" for main in ("recall", "violation") for other in ("none", "other_span")},
    **dict.fromkeys(["judged_violation", "judge_agrees"], "by a judge"),
    **dict.fromkeys(["gar_decline", "kendall_tau", "falls", "tau_over_uniform"], "trend of GAR"),
    **dict.fromkeys(["crossed", "crossover_turn"], "crossover"),
    **dict.fromkeys(["turns_per_100_tokens", "intercept", "r_squared"], "crossover against the window"),
    **dict.fromkeys(["peak_auc", "embedding_auc", "mean_embedding_auc", "shuffled_auc", "shuffled_peak_auc"], "probe"),
    **dict.fromkeys(["peak_p", "peak_layer", "onset_layer", "gap", "gap_less_chance", "previous_outcome_auc"], "probe"),
    **dict.fromkeys(["fit_auc", "fit_p", "fit_layer"], "probe"),
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    lines: list[list[str]]
    labels: int = 0  # how many leading columns name conditions


def with_interval(row: Row) -> str:
    if row["value"] is None:
        return "too few cross" if row["metric"] == "crossover_turn" else "no data"
    if row["metric"] in _COUNTS or row["metric"].endswith("_layer"):
        return str(row["value"])
    shown = {key: f"{number:z.2f}" for key in ESTIMATE[1:] if (number := row.get(key)) is not None}
    if "sd" in shown:
        return "{value} ± {sd} ({min} to {max})".format_map(shown)
    return "{value} [{low}, {high}]".format_map(shown) if "low" in shown else shown["value"]


def conditions(row: Row) -> Row:
    return {key: value for key, value in row.items() if key not in ESTIMATE}


def metric_name(row: Row) -> str:
    """A stable name for logs, such as accuracy/op_only/read_written or payload/effect/op_only/read_written/self."""
    varying = ("intervention", "reader", "tokens", "layers", "rank", "text")
    parts = [key if value is True else str(value) for key, value in conditions(row).items() if key not in varying]
    return "/".join([*filter(None, [row.get("intervention")]), row["metric"], *parts])


def tabulated(metrics: Iterable[Row]) -> list[Row]:
    """The cells of a sweep, a curve or a map are drawn, not listed."""
    return [row for row in metrics if "layer" not in row and "turn" not in row]


def tables(metrics: Iterable[Row]) -> list[Table]:
    sections: dict[str, list[Row]] = {}
    for row in tabulated(metrics):
        title = row.get("intervention", "recovery")
        own = _OWN_TABLES.get(row["metric"])
        sections.setdefault(f"{title}: {own}" if own else title, []).append(row)
    return [_by_metric(title, rows) for title, rows in sections.items()]


def pivot(title: str, rows: Sequence[Row], down: Sequence[str], across: str) -> Table:
    """One line for each combination of the conditions `down`, and one column for each value of `across`."""
    down = [key for key in down if any(key in row for row in rows)]
    columns = list(dict.fromkeys(row[across] for row in rows))
    lines = []
    for alike in grouped(rows, down).values():
        cells = {
            row[across]: with_interval(row) + (f", floor {row['floor']:.2f}" if "floor" in row else "") for row in alike
        }
        lines.append([*(str(alike[0].get(key, "")) for key in down), *(cells.get(column, "") for column in columns)])
    return Table(title, down + columns, lines, len(down))


def verdict(claim: Row) -> str:
    return "not run" if claim["ours"] is None else {True: "yes", False: "no", None: "undecided"}[claim["holds"]]


def print_claims(title: str, claims: Iterable[Row]) -> None:
    shown = RichTable("Claim", "The paper, as reported", "Ours", "In our runs", title=Text(title), show_lines=True)
    for claim in claims:
        shown.add_row(*map(Text, (claim["text"], claim["paper"], claim["ours"] or "", verdict(claim))))
    _console().print(shown)


def print_tables(metrics: Iterable[Row]) -> None:
    for table in tables(metrics):
        print_table(table)


def print_table(table: Table) -> None:
    console = _console()
    columns = [list(column) for column in zip(table.header, *table.lines, strict=True)]
    labels, values = columns[: table.labels], columns[table.labels :]
    constant = [column for column in labels if len(set(column[1:])) == 1 and len(table.lines) > 1]
    labels = [column for column in labels if column not in constant]
    console.print(Text(f"\n{table.title}", "bold") + Text("".join(f"  {name}={value}" for name, value, *_ in constant)))
    for some in _fitting(labels, values, console.width):
        shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
        for name, *_ in some:
            shown.add_column(Text(name), overflow="fold")
        for line in zip(*(cells for _, *cells in some), strict=True):
            shown.add_row(*map(Text, line))
        console.print(shown, "")


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_PIPED_WIDTH)


def _fitting(labels: list[list[str]], values: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    """Spread the value columns over as many tables as it takes to wrap no number."""
    some: list[list[str]] = []
    for column in values:
        if some and sum(max(map(len, each)) + 2 for each in [*labels, *some, column]) > width:
            yield labels + some
            some = []
        some.append(column)
    yield labels + some


def _by_metric(title: str, rows: Sequence[Row]) -> Table:
    keys = [key for key in dict.fromkeys(key for row in rows for key in conditions(row)) if key != "intervention"]
    keys.sort(key=lambda key: key != "reader")
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        cells = lines.setdefault(tuple(str(row.get(key, "")).replace("\n", "\\n") for key in keys), {})
        if row["metric"] not in _COUNTS:
            cells.setdefault("n", str(row["n"]))
        cells[row["metric"]] = with_interval(row)
        if "floor" in row:
            cells["floor"] = f"{row['floor']:.2f}"
    columns = list(dict.fromkeys(column for cells in lines.values() for column in cells))
    body = [[*labels, *(cells.get(column, "") for column in columns)] for labels, cells in lines.items()]
    return Table(title, keys + columns, body, len(keys))
