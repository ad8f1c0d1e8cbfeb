"""The study's commands. Runs that are compared have the same seed, and so the same test worlds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvlab.studies.base import Run

MODELS = {"cpu": ("smollm2_360m",), "paper": ("llama1b", "llama8b", "mistral7b")}
READERS = ("isolation", "ord")
SEEDS = (0, 1, 2)
CHAINS = (2, 3, 4)
FORMATS = {
    "digits": ("task=code",),
    "digits_capitals": ("task=code", "task.names=[A,B,C,D,E,F,G,H,J]"),
    "digits_words": ("task=code", "task.names=[apples,pears,cats,dogs,cars,books,pens,hats,cups]"),
    "strings": ("task=code_strings",),
    "strings_capitals": ("task=code_strings", "task.names=[A,B,C,D,E,F,G,H,J]"),
}

_QUANTIZED = ("llama8b", "mistral7b")
_CODE_TASKS = {"digits": "code", "strings": "code_strings"}
_NO_PAYLOAD = "interventions.payload=null"
_PERMUTED = "task.donor=permuted"
_EVERY_ROLE = (
    *("task.num_variables=5", "task.train_roles=[read,written,read_written,untouched]"),
    *("task.untouched_per_world=1", _PERMUTED, "intervention=footprint"),
)
_NEW_VALUES = (
    "task.vocabulary=[spoon,knife,shirt,candle,brush,toy,card,bottle,plate,stamp,rope,nail,drum,egg,leaf,comb]"
)


@dataclass(frozen=True)
class Size:
    training: Sequence[str] = ()
    control_training: Sequence[str] = ()
    follow_up: Sequence[str] = ()  # for the many evaluations of one reader
    values: str = "digits"  # of the code task
    probe: Sequence[str] = ()
    tomi: Sequence[str] = ()
    gsm8k: Sequence[str] = ()


SIZES = {
    "cpu": Size(
        training=("task.train_size=3072", "trainer.max_epochs=4"),
        control_training=("task.train_size=1024", "trainer.max_epochs=3"),
        follow_up=("task.test_size=128",),
        values="strings",
        probe=("intervention.layers=18-25",),
        tomi=("task.train_size=512", "task.test_size=100", "task.train_roles=[memory]", "trainer.max_epochs=10"),
        gsm8k=("task.train_size=512", "task.test_size=100", "trainer.max_epochs=3"),
    ),
    "paper": Size(),
}


def runs(size_name: str, model: str) -> list[Run]:
    size = SIZES[size_name]
    parts = {
        "main": [*_boxes(size), *_code(size), *_footprint(size), *_controls(size), *_limits(size)],
        "seeds": [
            _train(f"{reader}_seed{seed}", reader, "boxes", *size.training, f"regime={reader}", f"seed={seed}")
            for seed in SEEDS[1:]
            for reader in READERS
        ],
        "quantization": [_other_quantization(size, model)],
        "layers": list(_all_layers()) if size_name == "cpu" else [],  # the paper's size adapts all layers anyway
        "formats": list(_formats(size)),
        "tomi": [_train("tomi", "isolation", "tomi", "task=tomi", *size.tomi)],
        "gsm8k": [_train("gsm8k", "isolation", "gsm8k", "task=gsm8k", *size.gsm8k)],
    }
    return [replace(run, part=part) for part, some in parts.items() for run in some]


def _boxes(size: Size) -> Iterator[Run]:
    yield _train("isolation", "isolation", "boxes", *size.training, "interventions.payload.empty_donor=true")
    yield _train("ord", "ord", "boxes", *size.training, "regime=ord")
    for reader in READERS:
        yield _routing(size, f"routing_{reader}", reader, reader, "five_boxes")
    yield _locate("locate_payload", "isolation", "isolation", "boxes")
    yield _locate("locate_binding", "isolation", "isolation", "boxes_permuted", _PERMUTED)
    yield _locate("locate_routing", None, "base", "boxes_permuted", _PERMUTED)
    yield _locate("locate_line", "ord", "ord", "boxes_reordered", "task.donor=reordered")


def _code(size: Size) -> Iterator[Run]:
    for reader in READERS:
        name = f"code_{reader}"
        training = _train(name, reader, "code", f"task={_CODE_TASKS[size.values]}", *size.training, f"regime={reader}")
        routing = _routing(size, f"routing_{name}", name, reader, "five_variables", "task.operations=[copy,swap]")
        yield from (replace(run, labels={**run.labels, "values": size.values}) for run in (training, routing))


def _footprint(size: Size) -> Iterator[Run]:
    yield _train("footprint_boxes", "every_role", "five_boxes", *size.training, *_EVERY_ROLE, _NO_PAYLOAD)
    yield _train("footprint_code", "every_role", "five_digits", "task=code", *size.training, *_EVERY_ROLE)
    labels = {"reader": "every_role", "task": "increment"}
    yield Run("footprint_increment", "evaluate", ("task.operations=[increment]",), labels, "footprint_code")


def _controls(size: Size) -> Iterator[Run]:
    yield _follow_up(size, "filler", "task.filler='Nothing else happens in this room today.'")
    for regime in ("blocked", "shuffled"):
        yield _train(regime, regime, "boxes", *size.control_training, f"regime={regime}", _NO_PAYLOAD)


def _limits(size: Size) -> Iterator[Run]:
    yield _train("mixed", "mixed", "boxes", *size.training, "regime.open_share=0.25", _NO_PAYLOAD)
    yield _follow_up(size, "new_values", _NEW_VALUES)
    yield _follow_up(size, "new_operation", "task.operations=[copy]")
    for length in CHAINS:
        yield _follow_up(size, f"chain{length}", f"task.chain_length={length}")


def _other_quantization(size: Size, model: str) -> Run:
    kind = "none" if model in _QUANTIZED else "nf4"
    return _train("quantization", f"isolation_{kind}", "boxes", *size.training, f"quantization={kind}")


def _all_layers() -> Iterator[Run]:
    shorter = ("task.train_size=2048", "trainer.max_epochs=4")  # a step costs twice as much
    yield _train("all_layers", "all_layers", "boxes", *shorter, "regime.layers=null", _NO_PAYLOAD)
    yield _locate("locate_all_layers", "all_layers", "all_layers", "boxes_permuted", _PERMUTED)


def _formats(size: Size) -> Iterator[Run]:
    probe = ("intervention=probe", "intervention.span='op.source[-1]'", "intervention.roles=[written]", *size.probe)
    for name, arguments in FORMATS.items():
        sample = ("task.operations=[copy]", "task.val_size=320")
        yield Run(f"probe_{name}", "intervene", (*arguments, *sample, *probe), {"task": name})


def _train(name: str, reader: str, task: str, *arguments: str) -> Run:
    return Run(name, "train", arguments, {"reader": reader, "task": task})


def _follow_up(size: Size, name: str, *arguments: str) -> Run:
    labels = {"reader": "isolation", "task": f"boxes_{name}"}
    return Run(name, "evaluate", (*arguments, *size.follow_up, _NO_PAYLOAD), labels, "isolation")


def _routing(size: Size, name: str, after: str, reader: str, task: str, *arguments: str) -> Run:
    routing = ("intervention=routing", "task.num_variables=5", *arguments, *size.follow_up, _NO_PAYLOAD)
    return Run(name, "evaluate", routing, {"reader": reader, "task": task}, after)


def _locate(name: str, after: str | None, reader: str, task: str, *arguments: str) -> Run:
    return Run(name, "intervene", ("intervention=locate", *arguments), {"reader": reader, "task": task}, after)
