"""The record study's interventions and rules, on readers whose behaviour is planted."""

import re
from dataclasses import replace

import pytest
import torch
from test_interventions import asked, boxes, lead, logprobs, row_of, written

from kvlab import Boxes, FileTask, Footprint, KvlabError, Probe, Routing, Transplant
from kvlab.analysis.comparisons import correlation, over_seeds, paired_difference
from kvlab.analysis.metrics import matching
from kvlab.engine.cache import Cache
from kvlab.engine.scoring import Scores
from kvlab.interventions.footprint import holds
from kvlab.interventions.routing import OUTCOMES
from kvlab.regimes.reader import Isolation
from kvlab.studies.base import Evidence
from kvlab.studies.record import claims, conclusion
from kvlab.tasks.simulation import ROLES

EVERY_ROLE = {"num_variables": 5, "train_roles": ROLES}


def plant(monkeypatch, lm, answer):
    """Make the reader give `answer(asked box, own text, text of the cache that the operation came from)`."""
    donors, transplant = {}, Cache.transplant

    def remembering(cache, donor, *args, **settings):
        edited = transplant(cache, donor, *args, **settings)
        donors[edited] = donor
        return edited

    def score_many(variants, queries):
        for cache in variants:
            texts = zip(cache.text(["state", "op"]), donors.get(cache, cache).text(["state", "op"]), strict=True)
            given = torch.tensor(
                [
                    [word == f" {answer(query.text.split()[1], *pair)}" for word in query.candidates]
                    for pair, some in zip(texts, queries, strict=True)
                    for query in some
                ]
            )
            yield Scores(given * 3.0 - 4, given, torch.zeros(len(given), dtype=torch.long))

    monkeypatch.setattr(Cache, "transplant", remembering)
    monkeypatch.setattr(lm, "score_many", score_many)


def lines(text):
    return dict(re.findall(r"Box (\w) contains the (\w+)", text))


def operand(box, text):
    """The box whose contents end in `box`."""
    swapped = re.findall(r"Box (\w)", text.splitlines()[-1])
    return swapped[1 - swapped.index(box)] if box in swapped else box


def by_value(box, own, donor):
    value = lines(donor)[operand(box, donor)]
    return value if value in lines(own).values() else "nothing"


ROUTES = {
    "ignores": (lambda box, own, donor: lines(own)[operand(box, own)], "no_change", "no_change"),
    "by name": (lambda box, own, donor: lines(own)[operand(box, donor)], "same_name", "same_name"),
    "by line": (
        lambda box, own, donor: list(lines(own).values())[list(lines(donor)).index(operand(box, donor))],
        "same_line",
        "same_line",
    ),
    "by value": (by_value, "same_value", "other"),
    "payload": (lambda box, own, donor: lines(donor)[operand(box, donor)], "same_value", "donor_answer"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_routing_tells_planted_routes_apart(route, lm, monkeypatch):
    answer, with_same_values, with_new_values = ROUTES[route]
    plant(monkeypatch, lm, answer)
    metrics = Routing().run(lm, boxes(num_variables=5, test_size=20)).metrics
    for edit, outcome in {"same_values": with_same_values, "new_values": with_new_values, "none": "no_change"}.items():
        shares = {row["outcome"]: row["value"] for row in matching(metrics, metric="share", edit=edit)}
        assert shares == dict.fromkeys([*OUTCOMES, "other"], 0) | {outcome: 1}
    (beyond_payload,) = matching(metrics, metric="value_less_this", outcome="donor_answer")
    assert beyond_payload["value"] == (route == "by value")

    evidence = Evidence(None, [row | {"run": "routing_isolation"} for row in metrics], ["routing_isolation"])
    (claim,) = [
        claim for claim in (rule.claim(evidence) for rule in claims.CLAIMS) if claim.ours and "base model" in claim.text
    ]
    assert claim.holds == {"ignores": None, "by value": True}.get(route, False)


def test_a_routing_effect_is_that_of_stock_entries(lm, stock):
    task = boxes(num_variables=5)
    result = Routing(layers="1-3").run(lm, task)
    example = Routing().restated(task.examples("test")[0], task)
    (question,), (at, past) = example.questions, written(lm, stock, example.spans)
    for name, spans in example.other_donors.items():
        edited = [[part.clone() for part in layer] for layer in past]
        for layer, theirs in list(zip(edited, written(lm, stock, spans)[1], strict=True))[1:]:
            for own, given in zip(layer, theirs, strict=True):
                own[:, at["op"]] = given[:, at["op"]]
        before, after = logprobs(stock, past, question), logprobs(stock, edited, question)
        for outcome, word in zip(OUTCOMES, question.candidates, strict=True):
            row = row_of(result, example, question, edit=name, outcome=outcome)
            assert row["effect"] == pytest.approx(after(word) - before(word), abs=1e-4)
    assert result.figure.axes


def eliminating(box, own, _):
    """Knows the swapped values and which others occur, but not where."""
    others = sorted(value for name, value in lines(own).items() if operand(name, own) == name)
    return others[0] if operand(box, own) == box else lines(own)[operand(box, own)]


@pytest.mark.parametrize(
    ("answer", "untouched", "verdict"),
    [
        (eliminating, 1 / 3, True),
        (ROUTES["ignores"][0], 1, False),
        (lambda _, own, __: min(lines(own).values()), 0.2, None),
    ],
)
def test_the_footprint_allows_for_elimination(answer, untouched, verdict, lm, monkeypatch):
    plant(monkeypatch, lm, answer)
    result = Footprint().run(lm, boxes(**EVERY_ROLE, test_size=40))
    rows = {row["role"]: row for row in matching(result.metrics, metric="accuracy")}
    assert (rows["read_written"]["floor"], rows["untouched"]["floor"]) == (0.2, 0.333333)
    assert rows["untouched"]["value"] == pytest.approx(untouched, abs=0.06) and holds(result.metrics) is verdict
    (advantage,) = matching(result.metrics, metric="addressed_less_untouched")
    assert advantage["value"] == pytest.approx(rows["read_written"]["value"] - rows["untouched"]["value"], abs=1e-5)


def test_an_empty_donor_gives_the_operation_after_a_state_with_no_content(lm, stock):
    task = boxes(formats={"empty": "Box {name} contains the contents."})  # of equal length, so no key is moved
    result = Transplant(view="op_only", empty_donor=True).run(lm, task)
    for example, question in asked(task):
        at, past = written(lm, stock, example.spans)
        names = [each.text.split()[1] for each in example.questions]
        state = "".join(f"Box {name} contains the contents.\n" for name in names)
        empty = written(lm, stock, {"state": state, "op": example.spans["op"]})[1]
        before, after = (
            lead(stock, each, question, lambda _, __, i, j, at=at: j in at["state"]) for each in (past, empty)
        )
        assert row_of(result, example, question, edit="empty")["effect"] == pytest.approx(after - before, abs=1e-4)


def test_a_probe_finds_a_planted_answer_and_never_meets_the_test_split(lm):
    class NoTest(Boxes):
        def make_examples(self, split):
            assert split == "val"
            return super().make_examples(split)

    # The first layer's values depend on their own token alone, and `set` spells out its value.
    task = NoTest(val_size=120, operations=["set"], vocabulary=Boxes.VOCABULARY[:5])
    planted, absent = (
        matching(Probe(span=span, layers=0, roles=["written"]).run(lm, task).metrics, layer=None)[0]
        for span in ("op.value", "op.target")
    )
    assert (planted["value"], planted["n"]) == (1, 120) and absent["low"] < 1 / 5 < absent["high"]


@pytest.mark.parametrize(
    ("intervention", "task", "message"),
    [
        (Routing(), boxes(), "task.num_variables=5"),
        (Routing(), boxes(num_variables=5, operations=["set"]), "5 whose operation reads nothing"),
        (Routing(view="op_only"), boxes(num_variables=5), "Use view=open"),
        (Footprint(), boxes(train_roles=ROLES), "elimination gives away"),
        (Probe(), boxes(), "2 questions are asked"),
        (Probe(split="test"), boxes(), "no split for a probe 'test'"),
        (Transplant(empty_donor=True), FileTask([{"a": "b", "question": "q", "answer": "c"}], ["a"]), "empty_donor"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(intervention, task, message, lm):
    with pytest.raises(KvlabError, match=message):
        intervention.prepare(lm.blueprint, task, None)


def test_comparisons_between_runs():
    def answers(*scores):
        return [{"unit": at, "example": at, "question": "q", "accuracy": score} for at, score in enumerate(scores)]

    difference = paired_difference(answers(True, True, False, True), answers(False, True, False)[::-1], "accuracy")
    assert (difference["value"], difference["n"]) == (0.333333, 3) and difference["low"] < 0  # a signed rate
    cells = [{"layer": at, "value": value} for at, value in enumerate([1, 2, 4])]
    assert correlation(cells, [row | {"value": -row["value"]} for row in cells[::-1]], ["layer"])["value"] == -1
    seeds = [
        {"metric": "accuracy", "seed": seed, "value": value} for seed, value in [(0, 0.5), (0, 0.5), (1, 0.7), (2, 0.9)]
    ]
    (spread,) = over_seeds(seeds, ["metric"])
    assert [spread[key] for key in ("value", "sd", "min", "max", "n")] == [0.7, 0.2, 0.5, 0.9, 3]


def test_the_footprint_needs_a_reader_that_was_trained_on_untouched_variables(lm):
    task = boxes(**EVERY_ROLE, train_size=4)
    assert Footprint().prepare(lm.blueprint, task, Isolation().prepare(lm.blueprint, task)).test
    with pytest.raises(KvlabError, match="trained on every role"):
        Footprint().prepare(lm.blueprint, task, Isolation().prepare(lm.blueprint, boxes(train_size=4)))


def test_the_footprint_is_undecided_if_untouched_variables_do_as_well():
    rows = [rate("run", "op_only", 0.3, 0.2), rate("run", "op_only", 0.3, 1 / 3, "untouched")]
    assert holds([*rows, {"metric": "addressed_less_untouched", "low": -0.05, "high": 0.05}]) is None


def rate(run, view, value, floor, role="read_written"):
    interval = {"value": value, "low": value - 0.03, "high": value + 0.03, "floor": floor}
    return {"metric": "accuracy", "run": run, "reader": run, "view": view, "role": role} | interval


def verdict(words, *rows):
    evidence = Evidence(None, list(rows), [row["run"] for row in rows])
    (claim,) = [claim for claim in claims.CLAIMS if words in claim.text]
    controlled = replace(evidence, metrics=[conclusion.as_control(row, evidence) for row in rows])
    return claim.judge(controlled, *claim.runs)[1]


@pytest.mark.parametrize(("shuffled", "expected"), [(0.07, True), (0.2, False)])
def test_a_control_is_held_to_the_floor_of_no_information(shuffled, expected):
    rows = [rate(run, "blocked", 0.06, 0.0625) for run in ("blocked", "shuffled")]
    assert verdict("no information", *rows, rate("shuffled", "op_only", shuffled, 1 / 3)) is expected


@pytest.mark.parametrize(
    ("isolation", "ordinary", "expected"), [(0.9, 0.1, True), (0.5, 0.1, False), (0.9, 0.4, False)]
)
def test_recovery_takes_more_than_knowing_both_swapped_values(isolation, ordinary, expected):
    rows = [rate("isolation", "op_only", isolation, 1 / 3), rate("ord", "op_only", ordinary, 1 / 3)]
    assert verdict("cache: boxes", *rows) is expected


@pytest.mark.parametrize(("learned", "read", "expected"), [(0.9, 0.0, True), (0.9, 0.9, False), (0.3, 0.0, None)])
def test_taking_a_copy_for_a_swap_is_no_transfer(learned, read, expected):
    rows = [
        rate("new_operation", "op_only", value, 1 / 3, role) for role, value in {"written": 0.9, "read": read}.items()
    ]
    assert verdict("unseen operation", rate("isolation", "op_only", learned, 1 / 3), *rows) is expected
