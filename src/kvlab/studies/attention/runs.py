"""The study's commands, at the paper's size and at one that a CPU can run."""

from collections.abc import Sequence

from kvlab.studies.base import Run

_FAMILIES = ("mistral7b", "llama8b", "qwen7b", "mixtral")
MODELS = {"cpu": ("smollm2_360m",), "paper": (*_FAMILIES, "qwen3b", "qwen14b", "qwen32b")}
PRESSURES = ("none", "mild", "strong")
PERSONAS = [f"persona_{pressure}" for pressure in PRESSURES]
STEERED = ("steering", "policy_steering")
RETENTION, SWEEP, COMPLEXITY, POLICY, READER = "retention", "sweep", "complexity", "policy", "isolation"
_CLOSURE, _STEER = "intervention=closure", "intervention=probe_steering"
_THREE = "intervention.closures=[none,window,window_sink]"
_TWO = "intervention.closures=[none,window_sink]"
_SWEPT = "intervention.closures=[window_sink]"

# At the paper's size, a turn has about 200 tokens.
_LONG = ("task.reply_tokens=180", "task.instruction='Answer in detail.'", "task.val_size=100", "task.test_size=100")
_WIDE = (*_LONG, "intervention.window=4096", "intervention.batch_tokens=65536")
_SETTINGS: dict[str, dict[str, Sequence[str]]] = {
    "paper": {
        RETENTION: (*_WIDE, "task.turns=50"),
        SWEEP: (*_WIDE, "task.turns=50", "intervention.sweep=[1024,2048,6144]"),
        COMPLEXITY: (*_WIDE, "task.turns=50", "task.ask_every=1"),
        "persona": (*_WIDE, "task.turns=50"),
        POLICY: (*_WIDE, "task.turns=30"),
        READER: (*_LONG, "task.train_size=4096"),
    },
    "cpu": {
        RETENTION: (),
        SWEEP: ("task.turns=10", "task.test_size=16", "intervention.sweep=[96,128,192]"),
        COMPLEXITY: ("task.test_size=24", _TWO),
        "persona": (),
        POLICY: (),
        READER: ("task.val_size=16", "task.test_size=128", "trainer.max_epochs=4"),
    },
}


def runs(size: str, model: str) -> list[Run]:
    own = _SETTINGS[size]

    def closure(name: str, task: str, *arguments: str, **labels: str) -> Run:
        return Run(name, "intervene", (f"task={task}", _CLOSURE, *arguments), {"task": task, **labels})

    reader = ("task=retention", "regime=isolation", *own[READER])
    return [
        closure(RETENTION, RETENTION, *own[RETENTION]),
        closure(SWEEP, RETENTION, _SWEPT, *own[SWEEP]),
        closure(COMPLEXITY, COMPLEXITY, *own[COMPLEXITY]),
        *(
            closure(
                name,
                "persona",
                f"task.pressure={pressure}",
                _THREE if pressure == "none" else _TWO,
                *own["persona"],
                pressure=pressure,
            )
            for name, pressure in zip(PERSONAS, PRESSURES, strict=True)
        ),
        closure(POLICY, POLICY, _THREE, *own[POLICY]),
        Run(STEERED[0], "intervene", ("task=retention", _STEER, *own[RETENTION]), {"task": RETENTION}),
        Run(STEERED[1], "intervene", ("task=policy", _STEER, *own[POLICY]), {"task": POLICY}),
        Run(READER, "train", reader, {"task": RETENTION, "reader": READER}),
    ]
