"""The study's commands. Runs that are compared have the same seed, and so the same sequences."""

from collections.abc import Iterator
from dataclasses import replace

from kvlab.studies.base import Run

MODELS = {"cpu": ("smollm2_135m",), "paper": ("qwen_coder7b", "mistral7b_base")}
TASKS = ("q8", "d8")
RUNNING, FINAL = ("running_state", "final_answer")
LONGER = (9, 16)  # moves, where training has 8; from the tenth on, a step's number has two digits
SEEDS = (1, 2)

_TRAINING = {"cpu": (), "paper": ("task.train_size=1024", "task.val_size=128")}
_LONGER_SIZE = {"cpu": ("task.test_size=64",), "paper": ()}
_SWEEPS = ("intervention.sweep_layers=true", "intervention.sweep_ranks=[1,2,4,8,16,32]")
_NO_BASE = "with_base=false"  # the running-state run measures it


def runs(size: str, model: str) -> list[Run]:
    def variant(task: str, name: str, *arguments: str, format: str = "upfront") -> Run:
        return _train(size, task, f"{task}_{name}", RUNNING, format, _NO_BASE, *arguments)

    parts = {
        "main": [run for task in TASKS for run in _main(size, task)],
        "interleaved": [variant(task, "interleaved", format="interleaved") for task in TASKS],
        "unnumbered": [variant(task, "unnumbered", "trainer.max_epochs=15", format="unnumbered") for task in TASKS],
        "seeds": [variant(task, f"seed{seed}", f"seed={seed}") for seed in SEEDS for task in TASKS],
    }
    return [replace(run, part=part) for part, some in parts.items() for run in some]


def _main(size: str, task: str) -> Iterator[Run]:
    running = _train(size, task, f"{task}_{RUNNING}", RUNNING, "upfront")
    final = _train(size, task, f"{task}_{FINAL}", FINAL, "upfront", _NO_BASE)
    yield from (running, final)
    yield _on(running, f"{task}_sweeps", "intervention=state_edit", *_SWEEPS)
    yield _on(running, f"{task}_edges", "intervention=state_edges")
    yield _on(running, f"{task}_own_prefix", "intervention=own_prefix")
    for trained in (running, final):
        for moves in LONGER:
            arguments = ("intervention=tracking", f"task.num_moves={moves}", *_LONGER_SIZE[size])
            run = _on(trained, f"{trained.name}_{moves}_moves", *arguments)
            yield replace(run, labels={**run.labels, "moves": moves})


def _train(size: str, task: str, name: str, regime: str, format: str, *arguments: str) -> Run:
    chosen = (f"task={task}", f"regime={regime}", f"task.format={format}")
    return Run(
        name, "train", (*chosen, *_TRAINING[size], *arguments), {"reader": regime, "task": task, "format": format}
    )


def _on(trained: Run, name: str, *arguments: str) -> Run:
    return Run(name, "intervene", arguments, trained.labels, trained.name)
