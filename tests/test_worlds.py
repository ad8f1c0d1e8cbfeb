"""The generators, against running the Python lines and simulating the boxes from their text."""

import re

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from kvlab import Boxes, Code, KvlabError, Routing
from kvlab.cli.objects import build
from kvlab.interventions.routing import OUTCOMES
from kvlab.prompts.spans import flatten
from kvlab.tasks.simulation import World

SMALL = {"train_size": 60, "val_size": 20, "test_size": 60}


def text(spans, name):
    return "".join(piece.text for piece in flatten({name: spans[name]}))


class Variables(dict):
    """Notes what the code reads and writes."""

    def watch(self):
        self.read, self.written = set(), set()

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)

    def __setitem__(self, name, value):
        self.written.add(name)
        super().__setitem__(name, value)


@pytest.mark.parametrize("chain_length", [1, 3])
def test_code_answers_and_roles_are_what_python_does(chain_length):
    task = Code(**SMALL, num_variables=4, chain_length=chain_length, operations=["copy", "swap", "set", "increment"])
    roles = set()
    for example in task.examples("test"):
        for spans, field in [(example.spans, "answer"), (example.donor, "donor_answer")][: 1 + bool(example.donor)]:
            variables = Variables()
            variables.watch()
            exec(text(spans, "state"), {}, variables)
            variables.watch()
            exec(text(spans, "op"), {}, variables)
            for question in example.questions:
                name = question.text.split()[1]
                uses = ["read"] * (name in variables.read) + ["written"] * (name in variables.written)
                assert question.role == ("_".join(uses) or "untouched")
                assert getattr(question, field) == f" {dict(variables)[name]}" in question.candidates
                roles.add(question.role)
    assert len(roles) == 4


def simulate(spans):
    boxes = dict(state_lines(spans))
    for line in text(spans, "op").splitlines():
        first, *rest = re.findall(r"Box (\w)", line)
        if line.startswith("Swap"):
            boxes[first], boxes[rest[0]] = boxes[rest[0]], boxes[first]
        elif line.startswith("Copy"):
            boxes[rest[0]] = boxes[first]
        else:
            boxes[first] = line.split()[-1].rstrip(".")
    return boxes


def test_box_answers_follow_from_the_text_and_donors_share_no_value():
    for example in Boxes(**SMALL, num_variables=5, chain_length=2, operations=["swap", "copy", "set"]).examples("test"):
        own, theirs = simulate(example.spans), simulate(example.donor)
        assert [(each.answer, each.donor_answer) for each in example.questions] == [
            (f" {own[box]}", f" {theirs[box]}") for box in own
        ]
        assert text(example.spans, "op") == text(example.donor, "op")
        values = [set(re.findall(r"the (\w+)\.", text(spans, "state"))) for spans in (example.spans, example.donor)]
        assert not values[0] & values[1]


def test_splits_share_no_world_whatever_the_seed():
    def states(split):
        found = set()
        for seed in range(4):
            task = Boxes(**SMALL, names=list("ABCD"), vocabulary=Boxes.VOCABULARY[:8], seed=seed)
            own = [frozenset(text(example.spans, "state").splitlines()) for example in task.examples(split)]
            assert len(set(own)) == SMALL[f"{split}_size"]
            donors = [example.donor for example in task.examples(split) if example.donor]
            found |= {*own, *(frozenset(text(donor, "state").splitlines()) for donor in donors)}
        return found

    train, val, test = map(states, ("train", "val", "test"))
    assert not (train & val or train & test or val & test)


def test_the_seed_sets_the_examples_and_their_order():
    one, same, other = (Boxes(**SMALL, seed=seed) for seed in (0, 0, 1))
    assert one.examples("train") == same.examples("train") != other.examples("train")
    assert list(one.train_dataloader()) == list(same.train_dataloader()) != list(other.train_dataloader())
    assert sorted(index for batch in one.train_dataloader() for index in batch) == list(range(60))


def test_an_answer_that_starts_another_must_end():
    for vocabulary, expected in [([1, 12, 3, 4, 5, 6], True), (None, False)]:
        task = Code(vocabulary=vocabulary, test_size=1)
        assert task.query(task.examples("test")[0].questions[0], []).whole_word is expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"names": list("ABC"), "vocabulary": ["a", "b", "c", "d"]}, "Lower task.train_size"),
        ({"operations": ["swop"]}, "Did you mean 'swap'"),
        ({"operations": "swap"}, "must be a list"),
        ({"vocabulary": ["a", "a", "b"]}, "no repeats"),
        ({"num_variables": 12}, "12 variables need"),
        ({"test_size": 0}, "task.test_size must be"),
        ({"formats": {"question": "{box}?"}}, "no field of the question format 'box'"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(KvlabError, match=message):
        Boxes(**settings).examples("train")


def test_a_permuted_donor_holds_the_same_values_elsewhere():
    task = Boxes(**SMALL, donor="permuted")
    for example in task.examples("test"):
        own, theirs = simulate(example.spans), simulate(example.donor)
        assert sorted(own.values()) == sorted(theirs.values()) and all(own[box] != theirs[box] for box in own)
        assert [each.donor_answer for each in example.questions] == [f" {theirs[box]}" for box in own]
        assert World(dict(state_lines(example.donor)), ()).split == "test"


def test_a_reordered_donor_lends_the_line_on_which_to_look():
    for example in Boxes(**SMALL, donor="reordered").examples("test"):
        own, theirs = state_lines(example.spans), state_lines(example.donor)
        assert sorted(own) == sorted(theirs) and all(one != other for one, other in zip(own, theirs, strict=True))
        holder = {value: box for box, value in own}
        for question in example.questions:
            line = list(dict(theirs)).index(holder[question.answer.strip()])
            assert question.donor_answer == f" {own[line][1]}"


def state_lines(spans):
    return re.findall(r"Box (\w) contains the (\w+)\.", text(spans, "state"))


@pytest.mark.parametrize("operation", ["swap", "copy"])
def test_each_way_of_routing_predicts_its_own_word(operation):
    task = Boxes(**SMALL, num_variables=5, operations=[operation])
    restated = [Routing().restated(example, task) for example in task.examples("test")]
    usable = [example for example in restated if not isinstance(example, str)]
    assert len(usable) > 0.9 * len(restated)
    for example in usable:
        (question,) = example.questions
        asked, own = question.text.split()[1], state_lines(example.spans)
        words = dict(zip(OUTCOMES, (word.strip() for word in question.candidates), strict=True))
        assert len(set(words.values())) == 5 and words["no_change"] == simulate(example.spans)[asked]
        for name, donor in example.other_donors.items():
            theirs = state_lines(donor)
            (operand,) = set(re.findall(r"Box (\w)", text(donor, "op"))) - {asked}
            assert words["same_name"] == dict(own)[operand]
            assert words["same_line"] == own[list(dict(theirs)).index(operand)][1]
            shared = set(dict(own).values()) & set(dict(theirs).values())
            expected = {"same_values": ("same_value", 5), "new_values": ("donor_answer", 0)}[name]
            assert (simulate(donor)[asked], len(shared)) == (words[expected[0]], expected[1])
            assert World(dict(theirs), ()).split == "test"


def test_code_with_strings_is_python_too():
    with initialize_config_module("kvlab.conf", version_base="1.3"):
        settings = OmegaConf.to_container(compose("train", ["task=code_strings"]).task)
    task = build(settings | SMALL, "task")
    for example in task.examples("test"):
        variables = {}
        exec(text(example.spans, "state") + text(example.spans, "op"), {}, variables)
        for question in example.questions:
            exec(f'{question.text}{question.answer}"', {}, variables)
        exec(text(task.emptied(example), "state"), {}, variables)
        assert set(variables.values()) == {None}


def test_a_filler_and_fewer_untouched_questions_change_no_world():
    plain, varied = (
        Boxes(**SMALL, num_variables=5, **settings) for settings in ({}, {"filler": "Hm.", "untouched_per_world": 1})
    )
    assert varied.views["filler_only"] == ["filler"] and "filler_only" not in plain.views
    for split, untouched in {"train": 1, "test": 3}.items():
        for one, other in zip(plain.examples(split), varied.examples(split), strict=True):
            assert list(other.spans.items()) == [*one.spans.items(), ("filler", "Hm.\n")]
            assert set(other.questions) <= set(one.questions) and len(other.questions) == 2 + untouched
