"""Pin a hub model to the commit that a run first resolved, since a branch such as main can move."""

import json
from pathlib import Path

from kvlab.files import FORMAT, MODEL, RESULTS, read_versioned, write_json
from kvlab.runs import Settings, stored


def get_pinned_revision(directory: Path, settings: Settings) -> str | None:
    """Return the commit of the run in `directory` or of its `run=`, or else the revision that `settings` request."""
    requested = settings["model"]
    for run in [directory, *([Path(settings["run"])] if settings.get("run") else [])]:
        model = stored(run)["model"]
        if all(model.get(key) == requested.get(key) for key in ("name_or_path", "revision")):
            if (run / MODEL).exists():
                return read_versioned(run / MODEL, json.loads)["revision"]
            if (run / RESULTS).exists():
                return read_versioned(run / RESULTS, json.loads).get("provenance", {}).get("revision")
    return requested.get("revision")


def save_revision(directory: Path, revision: str | None) -> None:
    if revision is not None:
        write_json(directory / MODEL, {"format": FORMAT, "revision": revision})
