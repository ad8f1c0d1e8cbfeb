"""Scratchpad models and the tests of their register, against stock transformers and planted behaviours."""

import re

import pytest
import tiny
import torch
from peft import PeftModel
from planted import Planted, rule
from prompts import MINE, TEXT
from stock import Stock, close, differs
from test_training import attached, fit, our_gradients, randomize
from test_transitions import text

from kvlab import Code, KvlabError, OwnPrefix, StateEdges, StateEdit, StateProbe, Tracking, Transitions
from kvlab.analysis.metrics import matching, rate_difference, share_of
from kvlab.engine.adapter import ATTENTION_TARGETS
from kvlab.engine.store import Store
from kvlab.interventions.scratchpad import register
from kvlab.interventions.scratchpad.cases import phase_line
from kvlab.interventions.scratchpad.state_edit import is_used
from kvlab.interventions.trial import Lab
from kvlab.regimes.scratchpad import FinalAnswer, RunningState


def small(name="q8", **settings):
    return Transitions(name, **{"train_size": 3, "val_size": 12, "test_size": 6} | settings)


def value(result, **conditions):
    (row,) = matching(result.metrics, **conditions)
    return row["value"]


def marked(task, example, regime):
    """The training texts, with what is learned in angle brackets."""
    steps = example.steps
    if regime is FinalAnswer:
        lines = "".join(step.text + "\n" for step in steps) * task.leads_are_given
    else:
        lines = "".join(f"{s.text}<{s.answer}>" if task.leads_are_given else f"<{s.text}{s.answer}>" for s in steps)
    asked = [question for question in example.questions if question.role != "untouched"]
    return [
        text(example.spans) + (re.sub("[<>]", "", lines) if index else lines) + f"{question.text}<{question.answer}>"
        for index, question in enumerate(asked)
    ]


@pytest.mark.parametrize(
    ("family", "regime", "task", "layers"),
    [
        *((family, RunningState, small(), None) for family in tiny.FAMILIES),
        ("llama", RunningState, small(format="interleaved"), "2-3"),
        ("llama", RunningState, Code(train_size=3, chain_length=3), None),
        ("llama", FinalAnswer, small(), None),
        ("llama", FinalAnswer, small(format="interleaved"), None),
    ],
)
def test_gradients_equal_stock_peft_on_whole_sequences(family, regime, task, layers, pair_of, folder_of, tmp_path):
    training, lm, stock = regime(layers=layers), pair_of(family)[0], Stock(folder_of(family))
    model = randomize(attached(training, lm, task))
    model.adapter.save(tmp_path, lm.blueprint)
    loss, ours = our_gradients(training, model)
    peft, expected = PeftModel.from_pretrained(stock.model, tmp_path, is_trainable=True).eval(), 0
    for whole in (each for example in task.examples("train") for each in marked(task, example, regime)):
        parts = [stock.ids(part) for part in re.split("[<>]", whole)]
        ids = [stock.tokenizer.bos_token_id, *(token for part in parts for token in part)]
        labels = [token if index % 2 else -100 for index, part in enumerate(parts) for token in part]
        expected += torch.nn.functional.cross_entropy(stock.plain(ids)[:-1], torch.tensor(labels), reduction="sum")
    expected.backward()
    close(loss, expected, 1e-2)
    gradients = {name.replace(".default", ""): w.grad for name, w in peft.named_parameters() if "lora_" in name}
    assert ours.keys() == gradients.keys()
    for name, gradient in ours.items():
        close(gradient, gradients[name], 1e-4 * max(1, float(gradient.abs().max())))


def test_a_stored_scratchpad_adapter_writes_as_stock_peft_does(lm, folder_of, tmp_path):
    randomize(attached(RunningState(), lm, small())).adapter.save(tmp_path, lm.blueprint)
    model, stock = lm.with_adapter(tmp_path), Stock(folder_of("llama"))
    PeftModel.from_pretrained(stock.model, tmp_path)
    cache = model.write(MINE[0])
    close(model.read(cache, TEXT).logits[0], stock.plain(cache.input_ids[0] + stock.ids(TEXT))[-1])
    with pytest.raises(KvlabError, match="writes its own"):
        model.read(lm.write(MINE[0]), TEXT)
    close(model.with_adapter(None).write(MINE).values("sink"), lm.write(MINE).values("sink"))


def test_no_cache_outlives_the_weights_that_wrote_it(lm):
    model, store = attached(RunningState(), lm, small()), Store()
    prompts = lm.write(MINE).prompts
    before = store.write(model, prompts).values("op[-1]")
    differs(store.write(randomize(model), prompts).values("op[-1]"), before)


def test_residuals_stop_early_and_equal_stock(pair):
    lm, stock = pair
    cache, found = lm.write(MINE), lm.residuals(MINE, "op[-1]", layers=[0, 2])
    for row, ids in enumerate(cache.input_ids):
        close(found[row], stock.run(ids).residuals[[0, 2]][:, cache.positions("op[-1]")[row]], 3e-4)


def phase_residuals(stock, tokens):
    return stock.run(list(tokens.ids)).residuals[:, tokens.positions("phase")[0]]


def stock_lead(stock, case, layer=None, shift=0, blocked=None, phase=None):
    """One full pass for each candidate, with a hook."""
    at, totals = len(case.prompt), []
    start = [*case.prompt.ids, *stock.ids(f"{phase or case.own.phase}\n{case.step + 1}")]
    for state in case.candidates[:2]:
        answer = stock.ids(f" {state}")
        run = stock.run(start + answer[:-1], (), blocked, lambda i, j, h: h + shift if (i, j) == (layer, at) else h)
        totals.append(run.logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum())
    return float(totals[0] - totals[1])


def stock_shift(stock, trial, case, layer, rank):
    def difference(each):
        return (phase_residuals(stock, each.donor) - phase_residuals(stock, each.origin))[layer]

    basis = torch.linalg.svd(torch.stack([difference(each) for each in trial.fit])).Vh[:rank]
    return difference(case) @ basis.T @ basis, difference(case)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_edits_and_sweeps_equal_full_passes_with_hooks(family, pair_of):
    (lm, stock), task = pair_of(family), small(val_size=5, test_size=4)
    edit = StateEdit(rank=3, sweep_layers=True, sweep_ranks=[1])
    trial, rows = edit.prepare(lm.blueprint, task, None), edit.run(lm, task).rows
    assert {case.test for case in trial.test} == {"same_move", "move_swap", "conflict"}
    for case in trial.test:
        own = [row for row in matching(rows, example=case.example.name) if row.get("test", "same_move") == case.test]
        before, (shift, whole) = stock_lead(stock, case), stock_shift(stock, trial, case, 2, 3)
        expected = [
            ({"edit": "subspace", "sweep": None}, stock_lead(stock, case, 2, shift)),
            ({"edit": "whole_residual"}, stock_lead(stock, case, 2, whole)),
            ({"edit": "retyped"}, stock_lead(stock, case, phase=case.edited.phase)),
        ]
        for sweep, layer, rank in [("layer", 1, 3), ("layer", 3, 3), ("rank", 2, 1)] * (case.test == "same_move"):
            lead = stock_lead(stock, case, layer, stock_shift(stock, trial, case, layer, rank)[0])
            expected.append(({"edit": "subspace", "sweep": sweep, "layer": layer}, lead))
        for conditions, lead in expected:
            (row,) = matching(own, **conditions)
            assert row["effect"] == pytest.approx(lead - before, abs=1e-3)


def test_an_edit_changes_no_token_and_nothing_before_its_token_or_layer(lm):
    trial = StateEdit().prepare(lm.blueprint, small(), None)
    lab = Lab(lm, trial, Store())
    (batch,), fitted = lab.batches(register.of_test(trial.test, "same_move"), ""), register.Register(lab, [2], 0)
    edit = register.at_phase(fitted.shift("subspace", fitted.differences(batch, [2])[2], 2, 4), 2)
    line = [phase_line(case.own.phase) for case in batch.items]
    plain, edited = lm.extend(batch.cache, line), lm.extend(batch.cache, line, edits=[edit])
    assert edited.input_ids == plain.input_ids
    for layer, (one, other) in enumerate(zip(plain.entries, edited.entries, strict=True)):
        changed = ((one.keys != other.keys) | (one.values != other.values)).any(3).any(1)
        for row, (at,) in enumerate(plain.positions("phase")):
            assert not changed[row, :at].any() and changed[row, at] == (layer >= 2)


def test_controls_have_the_edits_rank_and_norm(lm):
    trial = StateEdit().prepare(lm.blueprint, small(), None)
    fitted = register.Register(Lab(lm, trial, Store()), [2], 0)
    moved = torch.randn(20, tiny.HIDDEN, generator=torch.Generator().manual_seed(1))
    real, random, orthogonal = (fitted.shift(edit, moved, 2, 3) for edit in ("subspace", "random", "orthogonal"))
    for control in (random, orthogonal):
        close(control.norm(dim=1), real.norm(dim=1))
        assert torch.linalg.matrix_rank(control, rtol=1e-4) == torch.linalg.matrix_rank(real, rtol=1e-4) == 3
    assert (orthogonal @ real.T).abs().max() < 1e-4 < (random @ real.T).abs().max()
    differs(random, real)


@pytest.mark.parametrize("name", ["q8", "d8"])
def test_donors_and_swaps_are_what_each_test_needs_and_stay_in_their_split(name, lm):
    task = small(name, test_size=40)
    trial, reader = StateEdit().prepare(lm.blueprint, task, None), Planted(lm, name, None)
    splits = {text(task.example("", walk).spans): walk.split for walk in all_walks(task)}
    assert {case.test for case in trial.test} == {"same_move", "move_swap", "conflict"}
    for split, cases in (("val", trial.fit), ("test", trial.test)):
        for case in cases:
            texts = [reader._text(case.prompt) + case.own.phase, *map(reader._text, (case.origin, case.donor))]
            (cell, phase, move), origin, donor = map(reader._parse, texts)
            assert origin[:2] == (cell, phase) and donor[:2] == (cell, 1 - phase)
            assert (origin[2] != move, donor[2] != move) == (case.test == "move_swap", case.test != "same_move")
            assert case.test == "same_move" or rule(name, cell, 0, "a") != rule(name, cell, 0, "b")
            assert {splits[re.search(r"Moves.*?\|.\n", each, re.DOTALL)[0]] for each in texts} == {split}


def all_walks(task):
    words = [f"{number:08b}".replace("0", "a").replace("1", "b") for number in range(256)]
    return [task.system.walk(start, word) for start in task.system.states for word in words]


@pytest.mark.parametrize("name", ["q8", "d8"])
@pytest.mark.parametrize(
    ("behaviour", "agreement", "selectivity", "used"),
    [("recomputes", 1, 1, True), ("ignores", 0, -1, False), ("copies_future", 1, -1, False)],
)
def test_planted_behaviours_get_their_scores(name, behaviour, agreement, selectivity, used, lm):
    result = StateEdit(rank=2).run(Planted(lm, name, behaviour), small(name, test_size=24))
    assert value(result, metric="edit_agreement", edit="subspace") == agreement
    assert value(result, metric="move_swap_selectivity", edit="subspace") == selectivity
    assert value(result, metric="conflict_selectivity", edit="subspace") == selectivity
    for control in ("random", "orthogonal", "none"):
        assert value(result, metric="edit_agreement", edit=control) == 0
    assert value(result, metric="edit_agreement", edit="retyped") == 1
    assert is_used(result.metrics) == used == ("So the written state is used" in result.findings[0])


def test_repeating_the_last_phase_is_not_taken_for_use(lm):
    result = StateEdit(rank=2).run(Planted(lm, "d8", "repeats_phase"), small("d8", test_size=96))
    assert matching(result.metrics, metric="edit_agreement", edit="subspace")[0]["low"] > 0.5
    assert not is_used(result.metrics)


def test_there_is_no_conflict_test_where_the_donor_has_not_seen_its_move(lm):
    metrics = {row["metric"] for row in StateEdit().run(lm, small(format="interleaved")).metrics}
    assert "move_swap_selectivity" in metrics and "conflict_selectivity" not in metrics


def test_the_search_finds_planted_edges(lm):
    result = StateEdges(layer=0, rank=2).run(Planted(lm, "q8", "recomputes", {1: 0.3, 3: 0.65, 2: 0.05}), small())
    shares = {
        (row["cut"], row["source"], row["edges"]): row["value"]
        for row in matching(result.metrics, metric="share_removed", layer=None)
    }
    expected = {("best_edge", "phase", "3"): 0.65, ("greedy_set", "phase", "3, 1"): 0.95, ("all", "phase", ""): 1}
    expected |= {("best_edge", "cell", "3"): 0, ("greedy_set", "cell", "3, 1"): 0}
    assert shares == pytest.approx(expected | {("all_but_greedy_set", "phase", "3, 1"): 0.05}, abs=1e-4)
    idle = StateEdges().run(Planted(lm, "q8", "ignores"), small())
    assert not matching(idle.metrics, metric="share_removed") and "no edge can carry it" in idle.findings[0]


def test_cut_effects_equal_stock_masks(lm, stock):
    task, search = small(val_size=4, test_size=2), StateEdges(layer=1, rank=2, by_head=True, max_edges=1)
    trial, rows = search.prepare(lm.blueprint, task, None), search.run(lm, task).rows
    for case in trial.test:
        own, shift = matching(rows, example=case.example.name), stock_shift(stock, trial, case, 1, 2)[0]
        (control,), (cell,) = matching(own, cut="best_edge", source="cell"), matching(own, layer=2, head=3)
        for row, edge, back in ((cell, (2, 3), 0), (control, tuple(map(int, control["edges"].split("."))), 2)):

            def blocked(layer, head, i, j, edge=edge, back=back, at=len(case.prompt)):  # noqa: B008
                return (layer, head) == edge and j == at - back and i > at

            expected = stock_lead(stock, case, 1, shift, blocked) - stock_lead(stock, case, blocked=blocked)
            assert row["effect"] == pytest.approx(expected, abs=1e-3)
        assert matching(own, cut="all")[0]["effect"] == pytest.approx(0, abs=1e-4)


def test_a_selectivity_of_one_is_not_certain():
    row = rate_difference([{"unit": unit, "a": True, "b": False} for unit in range(3)], "a", "b")
    assert (row["value"], row["low"], row["high"]) == (1, pytest.approx(2 * 0.025 ** (1 / 3) - 1, abs=1e-5), 1)


def test_a_share_has_the_interval_of_a_ratio():
    rows = [{"unit": unit, "whole": whole, "part": whole / 4} for unit, whole in enumerate([4.0, 5.0, 6.0])]
    assert [share_of(rows, "part", "whole")[key] for key in ("value", "low", "high")] == [0.25] * 3


@pytest.fixture(scope="module")
def learner(pair_of, folder_of, tmp_path_factory):
    """Trained to track, then weakened until it often errs; as kvlab and as stock peft run it."""
    task = Transitions("d8", format="interleaved", num_moves=5, train_size=96)
    regime = RunningState(learning_rate=3e-3, targets=[*ATTENTION_TARGETS, "gate_proj", "up_proj", "down_proj"])
    model, folder = attached(regime, pair_of("llama")[0], task), tmp_path_factory.mktemp("learner")
    tested = small("d8", format="interleaved", num_moves=5, val_size=8, test_size=24)
    fit(regime, task, max_epochs=20)
    while value(Tracking().run(model, tested), metric="accuracy", role="all_states") > 0.6:
        for weight in model.adapter.weights.values():
            weight.data *= 0.99
    model.adapter.save(folder, model.blueprint)
    stock = Stock(folder_of("llama"))
    PeftModel.from_pretrained(stock.model, folder)
    return model, stock, tested


def stock_lines(stock, ids, leads, residual=None):
    lines = []
    for lead in leads:
        ids, own = ids + stock.ids(lead), []
        while "\n" not in stock.tokenizer.decode(own) and len(own) < len(stock.ids(" A|0\n")) + 2:
            own.append(int(stock.run(ids + own, residual=residual).logits[-1].argmax()))
        lines.append(stock.tokenizer.decode(own).partition("\n")[0] + "\n")
        ids += stock.ids(lines[-1])
    return lines


def test_tracking_equals_stock_decoding(learner):
    model, stock, task = learner
    rows = Tracking().run(model, task).rows
    assert {row["accuracy"] for row in matching(rows, role="all_states")} == {True, False}
    for example in task.examples("test"):
        start = [stock.tokenizer.bos_token_id, *stock.ids(text(example.spans))]
        *states, answer = stock_lines(stock, start, [each.text for each in example.steps + example.questions])
        own = {row["role"]: row for row in matching(rows, example=example.name)}
        assert own["all_states"]["written"] == "".join(states)
        assert own["answer"]["accuracy"] == (answer == example.questions[0].answer)


def test_the_own_prefix_and_the_final_answer_equal_stock_decoding(learner):
    model, stock, task = learner
    edit = OwnPrefix(layer=1, rank=2)
    trial, result = edit.prepare(model.blueprint, task, None), edit.run(model, task)
    cases = [case for case, _ in edit._own_cases(Lab(model, trial, Store())) if case]
    assert 0 < value(result, metric="prefix_right") < value(result, metric="prefix_kept")
    for case in cases[::3]:
        leads = [each.text for each in case.example.steps + case.example.questions]
        start = [stock.tokenizer.bos_token_id, *stock.ids(text(case.example.spans))]
        own = "".join(map(str.__add__, leads, stock_lines(stock, start, leads[: case.step])))
        assert start + stock.ids(own) == list(case.origin.ids)
        shift, at = stock_shift(stock, trial, case, 1, 2)[0], len(case.prompt)

        def hook(layer, position, state, shift=shift, at=at):
            return state + shift if (layer, position) == (1, at) else state

        lines = stock_lines(stock, list(case.origin.ids), leads[case.step :], hook)
        (row,) = matching(result.rows, example=case.example.name, edit="subspace")
        target = task.system.walk(case.edited, case.walk.moves[case.step :]).states[-1]
        assert row["written"] == "".join(lines) and row["final_agreement"] == (lines[-1] == f" {target}\n")


def test_a_model_that_writes_no_states_has_no_rate(lm):
    result = OwnPrefix().run(lm, small())
    (row,) = matching(result.metrics, metric="edit_agreement", edit="subspace")
    assert (row["n"], row["value"], value(result, metric="left_out")) == (0, None, 6)


def test_the_probe_reads_the_phase_at_its_token_and_not_before(lm):
    result = StateProbe(layer=0).run(lm, small(test_size=96))
    assert value(result, site="at_phase", layer=None) == 1
    assert matching(result.metrics, site="before_phase", layer=0)[0]["low"] < 0.5


def test_a_system_with_three_phases_whose_cell_depends_on_the_phase(lm):
    table = {
        f"{cell}|{phase}": {"up": f"{cell}|{(phase + 1) % 3}", "go": f"{'LR' if phase else 'RL'}"[at] + f"|{phase}"}
        for at, cell in enumerate("LR")
        for phase in range(3)
    }
    task = small(table)
    for case in StateEdit().prepare(lm.blueprint, task, None).test:
        move = case.walk.moves[case.step]
        assert list(map(str, case.candidates[:2])) == [table[str(state)][move] for state in (case.edited, case.own)]
    assert matching(StateEdit().run(lm, task).metrics, metric="edit_agreement")[0]["n"] == 6


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"A|odd": {"a": "A|even", "b": "A|odd"}, "A|even": {"a": "A|odd", "b": "A|even"}}, "an edit needs one"),
        ({"A|0": {"a": "A|0", "b": "A|1"}, "A|1": {"a": "A|0", "b": "A|1"}}, "an edit can't show"),
    ],
)
def test_a_system_that_no_edit_can_test_is_refused(table, message, lm):
    with pytest.raises(KvlabError, match=message):
        StateEdit().run(lm, small(table))
