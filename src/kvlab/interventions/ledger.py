"""Each batch of an intervention is worked once: by one of a job's processes, and by one of its attempts."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from kvlab.engine.ranks import ALONE, Ranks
from kvlab.engine.tensors import load_plain, save_plain
from kvlab.files import FORMAT
from kvlab.tasks.examples import fingerprint

_BATCH_FILE = re.compile(r"\d+-\d+-[0-9a-f]{16}\.pt")


@dataclass
class Ledger:
    folder: Path | None = None  # where finished batches are kept; with none, they aren't
    ranks: Ranks = ALONE
    _calls: Any = field(default_factory=count)

    def map(self, jobs: Iterable[tuple[Callable[[], object], Callable[[], Any]]]) -> list[Any]:
        """Each job comes with what identifies its model and input, and returns plain data and CPU tensors."""
        call, own = next(self._calls), {}
        for number, (identity, job) in enumerate(jobs):
            if number % self.ranks.count == self.ranks.index:
                own[number] = self._once(f"{call}-{number}", identity, job)
        found = {number: each for some in self.ranks.gather(own) for number, each in some.items()}
        return [found[number] for number in sorted(found)]

    def delete_batches(self) -> None:
        """Delete the stored batches, and their directory unless it holds other files."""
        if self.folder is not None and self.folder.is_dir():
            for path in self.folder.iterdir():
                if _BATCH_FILE.fullmatch(path.name):
                    path.unlink()
            with suppress(OSError):
                self.folder.rmdir()

    def _once(self, name: str, identity: Callable[[], object], job: Callable[[], Any]) -> Any:
        if self.folder is None:
            return job()
        path = self.folder / f"{name}-{fingerprint(identity())}.pt"
        if path.exists():
            return load_plain(path, "Delete it, and that batch is run again.")["found"]
        found = job()
        self.folder.mkdir(exist_ok=True)
        save_plain(path, {"format": FORMAT, "found": found})
        return found
