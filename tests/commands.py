"""Type a command, in this process or in one of its own, and read what it left."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvlab.cli import main

ROOT = Path(__file__).parent.parent
SMALL = ["task.train_size=16", "task.val_size=4", "task.test_size=6", "trainer.max_epochs=2"]


def typed(name, *arguments):
    """Run in this process, which saves importing torch again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        getattr(main, name)()


def command(name, folder, *arguments):
    typed(name, *arguments, f"hydra.run.dir={folder}")
    return folder


def process(name, *arguments, **settings):
    words = [sys.executable, ROOT / f"{name}.py", *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, text=True, **pipes, **settings)


def metrics(folder):
    return json.loads((folder / "results.json").read_text())["metrics"]


def config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def refusal(capsys, *arguments, how=command):
    with pytest.raises(SystemExit) as stop:
        how(*arguments)
    message = capsys.readouterr().err + str(stop.value.code)
    assert "Traceback" not in message
    return message


def wandb_records(path):
    """What an offline run would send, by kind. The file is a LevelDB log: 32 KB blocks of chunks with 7-byte heads."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole, records = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        size, part = struct.unpack_from("<HB", data, at + 4)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if part in (1, 4):  # a whole record, or its last chunk
            record, whole = Record.FromString(whole), b""
            kind = record.WhichOneof("record_type")
            records.setdefault(kind, []).append(getattr(record, kind))
    return records


def logged(records):
    return [
        {(item.nested_key or [item.key])[0]: json.loads(item.value_json) for item in row.item}
        for row in records.get("history", [])
    ]
