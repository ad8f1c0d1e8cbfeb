"""Files of plain data and tensors. Loading one never runs code from it."""

from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from kvlab.errors import KvlabError
from kvlab.files import replacing, require_readable


def save_plain(path: Path, content: dict[str, Any]) -> None:
    buffer = BytesIO()  # torch's own writer would hide a full disk behind an error of its own
    torch.save(content, buffer)
    with replacing(path) as draft:
        draft.write_bytes(buffer.getvalue())


def load_plain(path: Path, fix: str) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = int(content["format"])
    except Exception as error:  # a cut-off archive fails in many ways
        raise KvlabError(f"{path} is damaged, or holds more than tensors and plain data. {fix}") from error
    require_readable(path, version)
    return content
