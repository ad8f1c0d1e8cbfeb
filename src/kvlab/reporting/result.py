"""What an intervention or a run found, and the files that hold it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from kvlab.analysis.metrics import Row
from kvlab.errors import KvlabError
from kvlab.files import EXAMPLES, FIGURES, FORMAT, REPORT, RESULTS, replacing, require_absent, write_json, write_text
from kvlab.prompts.spans import SINK
from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.prompts.tokens import Tokens
from kvlab.reporting import page
from kvlab.reporting.plotting import Picture
from kvlab.reporting.tables import print_tables

_LIBRARIES = ("kvlab", "torch", "transformers", "peft", "lightning")


class SamplePrompt(NamedTuple):
    name: str
    tokens: list[str]
    spans: list[str]
    visible: dict[str, set[int]]  # by view

    @classmethod
    def of(cls, prompt: Tokens, tokenizer: SpanTokenizer, views: Mapping[str, Sequence[str] | None]) -> Self:
        everything = set(range(len(prompt)))
        visible = {
            name: everything if spans is None else set(prompt.positions([SINK, *spans]))
            for name, spans in views.items()
        }
        return cls(prompt.label, tokenizer.token_pieces(prompt.ids), list(prompt.owners), visible)


@dataclass(repr=False)
class Result:
    metrics: list[Row]  # the rows of results.json
    rows: list[Row] = field(default_factory=list)  # the rows of examples.jsonl
    findings: list[str] = field(default_factory=list)
    drawings: Mapping[str, Callable[[Sequence[Row]], Picture]] = field(default_factory=dict)  # each is given `metrics`
    provenance: dict[str, Any] = field(default_factory=dict)
    prompt: SamplePrompt | None = None

    @property
    def table(self) -> pd.DataFrame:
        """One row for each metric and condition, with its 95% interval."""
        return pd.DataFrame(self.metrics)

    @property
    def examples(self) -> pd.DataFrame:
        """One row for each question and condition."""
        return pd.DataFrame(self.rows)

    @cached_property
    def figures(self) -> dict[str, Picture]:
        return {name: draw(self.metrics) for name, draw in self.drawings.items()}

    @property
    def figure(self) -> Picture:
        return next(iter(self.figures.values()))

    def labelled(self, reader: str, subject: str) -> Self:
        return replace(
            self,
            metrics=[row | {"reader": reader} for row in self.metrics],
            rows=[row | {"reader": reader} for row in self.rows],
            findings=[f"{reader.capitalize()} {subject}. {finding}" for finding in self.findings],
        )

    def __add__(self, other: "Result") -> "Result":
        drawings = {**other.drawings, **self.drawings}
        return Result(
            self.metrics + other.metrics,
            self.rows + other.rows,
            self.findings + other.findings,
            {name: drawings[name] for name in [*self.drawings, *other.drawings]},
            other.provenance | self.provenance,
            self.prompt or other.prompt,
        )

    def save(self, folder: str | Path, title: str = "kvlab report", *, was_interrupted: bool = False) -> None:
        """Write examples.jsonl, figures/, report.html and, last, results.json, which marks the folder as finished.

        Args:
            was_interrupted: The existing files are those of an earlier attempt at this call, and may be replaced.

        Raises:
            KvlabError: If any of those files exists. Then nothing is written.
        """
        directory = Path(folder).expanduser()
        if (directory / RESULTS).exists():
            raise KvlabError(f"{directory} already holds results. Choose another folder.")
        figure_paths = [path for name in self.drawings for path in list_figure_paths(directory, name)]
        if not was_interrupted:
            require_absent([directory / EXAMPLES, directory / REPORT, *figure_paths], "Move it, or save elsewhere.")
        pictures = save_figures(directory, self.figures)
        write_text(directory / EXAMPLES, "".join(json.dumps(row) + "\n" for row in self.rows))
        provenance = self.provenance | {"versions": {library: version(library) for library in _LIBRARIES}}
        write_text(directory / REPORT, page.report(title, self, pictures, provenance))
        write_json(directory / RESULTS, {"format": FORMAT, "provenance": provenance, "metrics": self.metrics})

    def show(self) -> None:
        print_tables(self.metrics)
        print(*self.findings, sep="\n\n")

    def __repr__(self) -> str:
        return "\n".join(self.findings)

    def _repr_html_(self) -> str:
        return page.summary(self, {name: figure.encoded("png") for name, figure in self.figures.items()})


def list_figure_paths(directory: Path, name: str) -> list[Path]:
    """Return the paths of a figure's PNG and PDF."""
    return [directory / FIGURES / f"{name}.{suffix}" for suffix in ("png", "pdf")]


def save_figures(folder: Path, figures: Mapping[str, Picture]) -> dict[str, bytes]:
    """Write each as PNG and PDF under figures/, and return the PNGs."""
    (folder / FIGURES).mkdir(parents=True, exist_ok=True)
    pictures = {name: figure.encoded("png") for name, figure in figures.items()}
    for name, figure in figures.items():
        for path, content in zip(list_figure_paths(folder, name), (pictures[name], figure.encoded("pdf")), strict=True):
            with replacing(path) as draft:
                draft.write_bytes(content)
    return pictures
