"""Merge the runs under a folder into one comparison, with the spread over seeds."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from kvlab.cli.mistakes import exit_on_user_error


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser("kvlab-report", description=__doc__, epilog="Example: kvlab-report outputs/my-sweep")
    parser.add_argument("folder", type=Path, help="searched at every depth")
    parser.add_argument("--out", type=Path, help="for report.html and results.json; by default the folder itself")
    options = parser.parse_args(arguments)
    from kvlab.reporting.comparison import Comparison

    folder = options.folder.expanduser()
    out = (options.out or folder).expanduser()
    with exit_on_user_error():
        comparison = Comparison(folder)
        comparison.save(out)
    comparison.show()
    print(f"\nReport: {out / 'report.html'}")
