"""Transition systems: the two groups, users' tables, and the text that a model sees."""

from itertools import product
from random import Random

import numpy as np
import pytest

from kvlab import Boxes, KvlabError, Transitions
from kvlab.prompts.spans import flatten
from kvlab.tasks.system import State

SWITCH = """on|0: {no: 01|0, yes: on|1}
on|1: {no: 01|1, yes: on|0}
01|0: {no: on|0, yes: 01|0}
01|1: {no: on|1, yes: 01|1}
"""
MATRICES = {
    "q8": {"a": np.array([[1j, 0], [0, -1j]]), "b": np.array([[0, 1], [-1, 0]])},  # the quaternions i and j
    "d8": {"a": np.array([[1, 0], [0, -1]]), "b": np.array([[0, 1], [1, 0]])},  # two mirrors of a square
}


def text(spans):
    return "".join(piece.text for piece in flatten(spans))


def from_file(tmp_path, content, encoding="utf-8"):
    (tmp_path / "table.yaml").write_bytes(content.encode(encoding))
    return Transitions(path=tmp_path / "table.yaml")


@pytest.mark.parametrize("name", MATRICES)
def test_the_table_is_the_group(name):
    """From any start, two words reach the same state exactly if their matrices are equal."""
    system = Transitions(name).system
    for start in system.states:
        pairs = set()
        for word in (word for length in range(6) for word in product("ab", repeat=length)):
            matrix = np.eye(2, dtype=complex)
            for move in word:
                matrix = matrix @ MATRICES[name][move]
            pairs.add((system.walk(start, word).states[-1], tuple(matrix.flatten())))
        assert len(pairs) == len({state for state, _ in pairs}) == len({matrix for _, matrix in pairs}) == 8


@pytest.mark.parametrize("name", MATRICES)
def test_a_move_flips_one_bit_and_the_moves_disagree_in_half_of_the_cells(name):
    system = Transitions(name).system
    for state, (move, bit) in product(system.states, {"a": 2, "b": 1}.items()):
        assert "ABCD".index(system.after(state, move).cell) == "ABCD".index(state.cell) ^ bit
    assert sum(system.after(state, "a").phase != system.after(state, "b").phase for state in system.states) == 4


@pytest.mark.parametrize(
    ("format", "whole", "direct"),
    [
        ("upfront", "Moves:\n1 b\n2 a\nStates:\n0 A|1\n1 B|1\n2 D|0\nFinal:", "Final:"),
        ("unnumbered", "Moves: b a\nStates:\n= A|1\n= B|1\n= D|0\nFinal:", "Final:"),
        ("interleaved", "States:\n0 A|1\n1 b B|1\n2 a D|0\nFinal:", "1 b\n2 a\nFinal:"),
    ],
)
def test_the_text(format, whole, direct):
    task = Transitions("d8", format=format)
    walk = task.system.walk(State("A", "1"), "ba")
    example = task.example("", walk)
    (question,) = example.questions
    asked = task.after_steps(example, question, [step.answer for step in example.steps])
    assert text(example.spans) + asked.text == text(task.spans(walk, 2)) + "Final:" == whole
    assert text(task.before_phase(walk, 2)) == whole.removesuffix("0\nFinal:")
    assert task.without_steps(example, question).text == direct and question.choices == [" D|0\n", " D|1\n"]


def test_a_chains_steps_follow_its_swaps():
    for example in Boxes(chain_length=3, train_size=20).examples("train"):
        lines = [line.replace(".", "").split() for line in text(example.spans).splitlines()]
        state = {words[1]: words[-1] for words in lines[:3]}
        for words, step in zip(lines[3:], example.steps, strict=True):
            state[words[5]], state[words[8]] = state[words[8]], state[words[5]]
            assert dict(pair.split(" = ") for pair in step.answer.strip().split(", ")) == state


def test_no_seed_or_task_moves_a_sequence_between_splits():
    seen = {}
    for name, seed, split in product(MATRICES, range(3), ("train", "val", "test")):
        task = Transitions(name, seed=seed)
        prompts = [text(example.spans) for example in task.examples(split)]
        assert len(set(prompts)) == task.sizes[split]
        assert all(seen.setdefault(prompt[:-2], split) == split for prompt in prompts)  # whatever the first phase


def test_a_small_system_gives_all_that_it_has():
    task = Transitions("q8", num_moves=4)
    assert sum(len(task.examples(split)) for split in ("train", "val", "test")) == 8 * 2**4
    with pytest.raises(KvlabError, match="split has no sequence"):
        [Transitions({"A|0": {"a": "A|0"}}).examples(split) for split in ("train", "val")]


def test_the_floor_is_the_best_guess_of_a_phase():
    def floors(task):
        example = task.example("", task.draw(Random(0)))
        return [task.floor(questions, "open") for questions in (example.questions, example.steps)]

    assert floors(Transitions("q8")) == floors(Transitions("d8")) == pytest.approx([1 / 2, 3 / 4])
    sticky = {"A|0": {"a": "A|0", "b": "A|0"}, "A|1": {"a": "A|0", "b": "A|1"}}
    assert floors(Transitions(sticky, num_moves=3))[0] == pytest.approx(15 / 16)


def test_a_longer_test_sequence_never_starts_with_a_training_one():
    task = Transitions("q8", num_moves=9)
    task.examples("test")
    assert {task.system.walk(walk.states[0], walk.moves[:8]).split for walk in task.walks.values()} == {"test"}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (SWITCH, "utf-8-sig"),
        (SWITCH, "utf-16"),
        ("# My switch\r\n\r\n" + SWITCH.replace("\n", "\r\n"), "utf-8"),
        ("".join(reversed(SWITCH.replace("|", " | ").splitlines(keepends=True))), "utf-8"),
        (SWITCH.replace(" {", "\n  ").replace(", ", "\n  ").replace("}", ""), "utf-8"),
    ],
)
def test_a_users_table_as_saved(content, encoding, tmp_path):
    task = from_file(tmp_path, content, encoding)
    assert task.system.walk(State("on", "0"), ["yes", "no"]).states[-1] == ("01", "1")
    assert task.examples("test") == from_file(tmp_path, SWITCH).examples("test")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SWITCH.replace(", yes: on|0", ""), r"incomplete. Add the next state for: on\|1 by yes\."),
        (SWITCH.rpartition("01|1: ")[0], r"incomplete: on\|1 by no leads to 01\|1"),
        (SWITCH + "on|0: {no: on|0, yes: on|0}", r"table.yaml: The table lists on\|0 twice"),
        (SWITCH + "on | 0: {no: on|0, yes: on|0}", r"lists on\|0 twice"),
        (SWITCH.replace("no: 01|0", "no: 01|0, no: 01|1"), "lists no twice"),
        (SWITCH.replace("yes: on|1", "yes: on1"), r"'on1' \(on\|0 by yes\) is no state"),
        (SWITCH.replace("yes: on|1", "yes: "), r"'' \(on\|0 by yes\) is no state"),
        (SWITCH.replace("}", "", 1), "not a YAML table.*line 2"),
        ("", "one line for each state"),
        ("A|0:\n", "lists no moves"),
    ],
)
def test_a_bad_table_is_refused_by_its_gap(content, message, tmp_path):
    with pytest.raises(KvlabError, match=message):
        from_file(tmp_path, content)
