"""Donors for a world. Each lies in its recipient's split, so a test never hands a reader a world from training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from kvlab.tasks.simulation import World

_DRAWS = 300
ROUTING_VARIABLES = 5  # the one asked about, and a line for each of four readings


def disjoint(world: World, vocabulary: Sequence[str], random: Random) -> World | None:
    """The same names and operations over other values."""
    taken = {*world.state.values(), *world.outcome().values()}
    free = [value for value in vocabulary if value not in taken]
    if len(free) < len(world.state):
        return None
    return _redrawn(world, free, vocabulary, random, lambda _: True)


def permuted(world: World, vocabulary: Sequence[str], random: Random) -> World | None:
    """The same names, operations and values, with no value in its old place. Knowing which occur is then no help."""

    def all_moved(donor: World) -> bool:
        return all(donor.state[name] != value for name, value in world.state.items())

    return _redrawn(world, list(world.state.values()), vocabulary, random, all_moved)


def reordered(world: World, vocabulary: Sequence[str], random: Random) -> World:
    """The same world with each line in another place."""
    lines = list(world.state.items())
    shift = random.randrange(1, len(lines))
    return replace(world, state=dict(lines[shift:] + lines[:shift]))


def read_by_line(world: World, donor: World) -> World:
    """What a reader would take the world for, if it looked for each variable on its line in the donor."""
    return replace(world, state=dict(zip(donor.state, world.state.values(), strict=True)))


@dataclass(frozen=True)
class Rerouting:
    """Two donors whose operation reads another variable, and the value of `asked` under each way of following them."""

    asked: str
    same_values: World  # its operand holds a value that stands on one of the recipient's lines
    new_values: World  # its operand holds a value that the recipient lacks
    predicted: dict[str, str]


def rerouted(world: World, vocabulary: Sequence[str], random: Random) -> Rerouting | None:
    """The donor's operand has one recipient line's name, another's place and a third's value."""
    (operation,) = world.operations
    operand = random.choice(["source", "target"]) if operation.kind == "swap" else "source"
    asked = operation.target if operand == "source" else operation.source
    others = [name for name in world.state if name not in (operation.source, operation.target)]

    def reading(name: str) -> World:
        return replace(world, operations=(replace(operation, **{operand: name}),))

    for _ in range(_DRAWS):
        by_name, by_line, by_value = random.sample(others, 3)
        names = [{by_name: by_line, by_line: by_name}.get(name, name) for name in world.state]
        kept = {asked: world.state[asked], by_name: world.state[by_value]}
        rest = [value for value in world.state.values() if value not in kept.values()]
        random.shuffle(rest)
        same = replace(reading(by_name), state={name: kept[name] if name in kept else rest.pop() for name in names})
        if same.split == world.split and (new := disjoint(same, vocabulary, random)):
            outcomes = {
                "no_change": world,
                "same_name": reading(by_name),
                "same_line": reading(by_line),
                "same_value": reading(by_value),
                "donor_answer": new,
            }
            predicted = {name: each.outcome()[asked] for name, each in outcomes.items()}
            if len(set(predicted.values())) == len(predicted):
                return Rerouting(asked, same, new, predicted)
    return None


def _redrawn(
    world: World, values: Sequence[str], vocabulary: Sequence[str], random: Random, fits: Callable[[World], bool]
) -> World | None:
    for _ in range(_DRAWS):
        donor = replace(world, state=dict(zip(world.state, random.sample(values, len(world.state)), strict=True)))
        if fits(donor) and donor.split == world.split and donor.within(vocabulary):
            return donor
    return None
