"""A published data set: files named for their splits, whose unusable records are counted."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvlab.errors import KvlabError
from kvlab.tasks.base import SPLIT_NAMES, SPLITS, Task, checked_sizes
from kvlab.tasks.examples import Example, fingerprint

_UNNAMED = "train"  # a lone file whose name states no split is divided like a lone training file
_SPLIT_WORDS = SPLIT_NAMES | {"training": "train", "testing": "test"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class Corpus(Task):
    """A subclass says how to `read` its files. A size counts stories or problems."""

    whole_word = True

    def __init__(
        self,
        *,
        train_size: int | None = None,
        val_size: int | None = 16,
        test_size: int | None = None,
        keeps_file_order: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.keeps_file_order = keeps_file_order
        self.sizes = checked_sizes(train_size, val_size, test_size, may_be_all=True)
        self._units: dict[str, dict[str, list[Example]]] = {split: {} for split in SPLITS}
        sources = self.read()
        for split in reversed(SPLITS):
            self._add(split, sources.get(split, ()), [other for other in SPLITS[1:] if other not in sources])

    @abstractmethod
    def read(self) -> Mapping[str, Iterable[Example]]:
        """The examples of each published split. Those of one story or problem share a `group`."""

    def make_examples(self, split: str) -> list[Example]:
        if not self._units[split]:
            reasons = "; ".join(f"{count} {reason}" for reason, count in self.unusable.items())
            raise KvlabError(
                f"The data has no usable {split} records. Give task.path a folder with a train and a test file."
                + f" Left out: {reasons}." * bool(reasons)
            )
        units = list(self._units[split])
        if not self.keeps_file_order:
            units.sort(key=fingerprint)
        return [example for unit in units[: self.sizes[split]] for example in self._units[split][unit]]

    def training_fingerprints(self) -> list[str]:
        return sorted({example.unit for split in ("train", "val") for example in self.examples(split)})

    def held_out(self, split: str, seen: Collection[str], with_fit: bool) -> tuple[list[Example], list[Example]]:
        fit, test = super().held_out(split, seen, with_fit)
        return fit, [example for example in test if example.unit not in seen]

    def _add(self, source: str, examples: Iterable[Example], unpublished: Sequence[str]) -> None:
        """Each split that has no file takes a tenth of the training records, the same for every seed and size."""
        repeated = set()
        for example in examples:
            digit = int(example.unit, 16) % 10
            split = unpublished[digit] if source == "train" and digit < len(unpublished) else source
            if any(example.unit in units for other, units in self._units.items() if other != split):
                repeated.add(example.unit)
            else:
                self._units[split].setdefault(example.unit, []).append(example)
        self.unusable[f"{source} records that are also in a held-out split"] += len(repeated)
        self.unusable = +self.unusable


def split_files(path: str | Path, suffixes: Sequence[str]) -> dict[str, Path]:
    """Return the file of each split. A word of its name states the split, as in fb_all_test.txt or test (1).jsonl.

    In a directory, a name that ends in the split, such as test.jsonl, hides one like test_socratic.jsonl.
    """
    path = Path(str(path)).expanduser()
    if not path.is_dir():
        return {_infer_split(path) or _SPLIT_WORDS.get(path.parent.name.casefold(), _UNNAMED): path}
    candidates: dict[str, list[Path]] = {}
    for file in sorted(path.iterdir()):
        if file.suffix.lower() in suffixes and not file.name.startswith(".") and (split := _infer_split(file)):
            candidates.setdefault(split, []).append(file)
    files = {}
    for split, paths in candidates.items():
        files[split], *others = [file for file in paths if _list_words(file)[-1] in _SPLIT_WORDS] or paths
        if others:
            raise KvlabError(
                f"{files[split].name} and {others[0].name} in {path} are both {split} files. Move one away."
            )
    if not files:
        raise KvlabError(f"{path} has no file such as train{suffixes[0]} or test{suffixes[0]}. Check task.path.")
    return files


def from_hub(name: str, part: str, files: str) -> dict[str, Any]:
    import datasets  # slow to import, and files don't need it

    try:
        return dict(datasets.load_dataset(name, part))
    except OSError as error:
        raise KvlabError(
            f"{name} can't be fetched from the hub. Check your connection, or give task.path a folder with {files}."
        ) from error


def _infer_split(file: Path) -> str | None:
    splits = sorted({_SPLIT_WORDS[word] for word in _list_words(file) if word in _SPLIT_WORDS})
    if len(splits) > 1:
        raise KvlabError(f"The name of {file} states the splits {' and '.join(splits)}. Rename it to state one.")
    return splits[0] if splits else None


def _list_words(file: Path) -> list[str]:
    return [word.lower() for word in _WORD.findall(file.stem)]
