"""Readers, against the plain two-pass recipe on transformers and peft."""

import json
import shutil

import lightning
import pytest
import tiny
import torch
from peft import PeftModel
from prompts import MINE, TEXT
from stock import Stock, close, differs

import kvlab
from kvlab import Boxes, Code, KvlabError
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.store import Store
from kvlab.engine.training_features import TrainingFeatures
from kvlab.engine.training_step import TrainingStep
from kvlab.engine.variant_attention import VariantAttention
from kvlab.regimes.reader import Isolation, Ord, ReaderTraining, Shuffled


def attached(regime, lm, task, memory_gb=1):
    regime.prepare(lm.blueprint, task)
    torch.manual_seed(0)
    return regime.attach(lm, Store(memory_gb))


def randomize(reader):
    torch.manual_seed(1)
    for weight in reader.adapter.weights.values():
        weight.data.normal_(std=0.05)
    return reader


def fit(regime, task, **settings):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    lightning.Trainer(accelerator="cpu", **{"max_epochs": 2} | quiet | settings).fit(regime, datamodule=task)
    return torch.cat([weight.detach().flatten() for weight in regime.parameters()])


def list_prompts(regime):
    return [example.prompt for example in regime.examples]


def list_queries(regime):
    """Return each training example's queries, built from the task and not from the regime's trees."""
    return [
        regime.queries_for(
            regime.task, example, [question for question in example.questions if question.role in regime.spec.roles]
        )
        for example in regime.task.lessons()
    ]


def our_gradients(regime, reader):
    loss = TrainingStep(regime.build_features()).compute_loss(range(len(regime.examples)))
    return loss, dict(
        zip(reader.adapter.weights, torch.autograd.grad(loss, list(reader.adapter.weights.values())), strict=True)
    )


def two_pass_gradients(stock, adapter_folder, regime):
    """For every question: write with the adapter off, then read with it on."""
    peft = PeftModel.from_pretrained(stock.model, adapter_folder, is_trainable=True).eval()
    total = 0
    for index, (prompt, queries) in enumerate(zip(list_prompts(regime), list_queries(regime), strict=True)):
        view = "open" if index in regime.opened else regime.view
        hidden = prompt.positions({"open": [], "op_only": ["state"], "blocked": ["state", "op"]}[view])
        for query in queries:
            with peft.disable_adapter(), torch.no_grad():
                past = stock.run(list(prompt.ids)).past
            answer = stock.ids(query.candidates[0])
            ids = stock.ids(query.text) + answer[:-1]
            logits = stock.run(ids, past, lambda layer, head, i, j, hidden=hidden: j in hidden).logits
            total += torch.nn.functional.cross_entropy(logits[-len(answer) :], torch.tensor(answer), reduction="sum")
    total.backward()
    return total, {
        name.replace(".default", ""): weight.grad for name, weight in peft.named_parameters() if "lora_" in name
    }


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("make_regime", "make_task"),
    [
        (lambda: Isolation(layers="2-3"), lambda: Boxes(train_size=3, instruction="Box and Box")),
        (lambda: Isolation(open_share=0.4), lambda: Boxes(train_size=3)),
        (lambda: ReaderTraining("blocked"), lambda: Boxes(train_size=3, instruction="Box and Box")),
        (Ord, lambda: Code(train_size=3, vocabulary=[1, 22, 333, 45, 6, 78])),  # answers of many tokens
    ],
)
def test_gradients_equal_the_two_pass_recipe(family, make_regime, make_task, pair_of, folder_of, tmp_path):
    regime, lm = make_regime(), pair_of(family)[0]
    reader = randomize(attached(regime, lm, make_task()))
    reader.adapter.save(tmp_path, lm.blueprint)
    loss, ours = our_gradients(regime, reader)
    expected_loss, expected = two_pass_gradients(Stock(folder_of(family)), tmp_path, regime)
    close(loss, expected_loss, 1e-3)
    assert ours.keys() == expected.keys() and all(gradient.any() for gradient in ours.values())
    for name, gradient in ours.items():
        close(gradient, expected[name], 1e-4 * max(1, float(gradient.abs().max())))


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_quantized_gradients_are_right_after_a_pass_with_no_gradient(quantization, folder_of):
    import bitsandbytes

    quantized = kvlab.load(folder_of("llama"), dtype="float32", device="cpu", quantization=quantization)
    plain = kvlab.load(folder_of("llama"), dtype="float32", device="cpu")
    for name, module in plain.model.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            weight = quantized.model.model.get_submodule(name).weight
            assert weight.dtype in (torch.uint8, torch.int8)
            module.weight.data = (
                bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state).float()
                if quantization == "nf4"
                else weight.data * weight.SCB[:, None] / 127
            )
    gradients = []
    for lm in (quantized, plain):
        lm.read(lm.write(MINE), TEXT)
        regime = Isolation()
        found = our_gradients(regime, randomize(attached(regime, lm, Boxes(train_size=4))))[1]
        gradients.append(torch.cat([gradient.flatten() for gradient in found.values()]))
    # int8 also rounds its inputs.
    assert torch.cosine_similarity(*gradients, dim=0) > (0.9999 if quantization == "nf4" else 0.98)
    close(
        quantized.read(quantized.write(MINE), TEXT).logits[1],
        quantized.read(quantized.write(MINE[1]), TEXT).logits[0],
        1e-3,
    )


def test_training_changes_the_reader_and_leaves_the_writer_bit_identical(pair):
    lm, task, regime = pair[0], Boxes(train_size=8, batch_size=4), Isolation(learning_rate=0.01, warmup_steps=0)
    before = lm.write(MINE)
    logits = lm.read(before, TEXT).logits
    reader = attached(regime, lm, task)
    fit(regime, task)
    for old, new in zip(before.entries, reader.write(MINE).entries, strict=True):
        assert torch.equal(old.keys, new.keys) and torch.equal(old.values, new.values)
    assert torch.equal(lm.read(before, TEXT).logits, logits)
    differs(reader.read(before, TEXT).logits, logits)


def test_each_prompt_is_written_once_or_again_past_the_budget_with_the_same_result(lm, monkeypatch):
    written, write = [], kvlab.LanguageModel.write
    monkeypatch.setattr(kvlab.LanguageModel, "write", lambda lm, prompts: written.extend(prompts) or write(lm, prompts))
    weights, counts = [], []
    for memory_gb in (1, 6e-5, 0):
        task, regime = Boxes(train_size=8, batch_size=4), Isolation(learning_rate=1e-3)
        attached(regime, lm, task, memory_gb)
        weights.append(fit(regime, task))
        counts.append(len(written))
        assert regime.build_features().nbytes <= memory_gb * 1e9
        written.clear()
    assert counts[0] == 8 and 8 < counts[1] < 16 and counts[2] == 16
    close(weights[0], weights[1])
    close(weights[0], weights[2])


def test_features_hold_visible_columns_of_adapted_layers_and_shared_columns_once(lm):
    regime = Isolation(layers=[3])
    attached(regime, lm, Boxes(train_size=12, instruction="Box and Box"))
    features = regime.build_features()
    prefixes = {
        prompt.ids[: position + 1]
        for prompt in list_prompts(regime)
        for position in prompt.positions(["sink", "instruction", "op"])
    }
    assert features.columns.shape[:3] == (1, 2, len(prefixes))
    assert features.nbytes == features.columns.nbytes + features.hidden_states.nbytes
    assert len(prefixes) < sum(len(example.visible_positions) for example in regime.examples)


@pytest.mark.parametrize("max_bytes", [0, 40_000])
def test_features_beyond_the_budget_give_the_same_gradient(max_bytes, lm):
    regime = Isolation(layers="1-3", open_share=0.5)
    reader = randomize(attached(regime, lm, Boxes(train_size=6, instruction="Box and Box")))
    partial_features = TrainingFeatures(reader, regime.examples, range(6), max_bytes, batch_size=4)
    partial_features.write_examples(partial_features.resident_indices, reader.write)
    assert (0 < len(partial_features.resident_indices) < 6) == (max_bytes > 0)
    steps = [TrainingStep(features) for features in (partial_features, regime.build_features())]
    for indices in ([5, 0, 3, 1], [2, 4, 5]):
        actual, expected = (step.compute_loss_and_gradient(step.features.build_batch(indices, False)) for step in steps)
        close(actual, expected, 1e-3)


def test_a_mask_that_leaks_stops_training(lm, monkeypatch):
    regime = Isolation()
    attached(regime, lm, Boxes(train_size=2))
    with monkeypatch.context() as patch:
        patch.setattr("kvlab.engine.views.only", lambda spans: kvlab.hide("state[1:]"))
        with pytest.raises(AssertionError, match="does not match the view"):
            regime.build_features()
    compute_visibility = VariantAttention.compute_visibility
    monkeypatch.setattr(
        VariantAttention, "compute_visibility", lambda *args: torch.ones_like(compute_visibility(*args))
    )
    with pytest.raises(AssertionError, match="does not match the view"):
        regime.build_features()


def test_a_reader_learns_what_its_view_shows(answering):
    lm = answering[0]
    task, regime = Boxes(train_size=256, operations=["set"], test_size=32), Isolation(learning_rate=0.002)
    reader = attached(regime, lm, task)
    fit(regime, task, max_epochs=12, gradient_clip_val=1)
    accuracy = kvlab.Recovery(roles=["written"]).run(reader, task).table.query("metric == 'accuracy'").set_index("view")
    assert accuracy.value["op_only"] > 0.6 and accuracy.answer_in_view["op_only"] is True
    assert accuracy.low["blocked"] <= accuracy.floor["blocked"] == 1 / 16


def test_muon_orthogonalizes_the_update_and_adamw_does_not(lm):
    """From B = 0, one step's B is the update itself."""
    condition_numbers = {}
    for optimizer in ("muon", "adamw"):
        task, regime = Boxes(train_size=16), Isolation(rank=4, layers=[3], targets=["o_proj"], optimizer=optimizer)
        weights = attached(regime, lm, task).adapter.weights
        fit(regime, task, max_epochs=1)
        (update,) = [weight for name, weight in weights.items() if "lora_B" in name]
        condition_numbers[optimizer] = float(torch.linalg.cond(update.detach()))
    assert condition_numbers["muon"] < 1.8 < condition_numbers["adamw"]
    with pytest.raises(KvlabError, match="Did you mean 'muon'"):
        Isolation(optimizer="muom")


def test_expected_time_extrapolates_from_one_write_and_one_step(lm, monkeypatch, capsys):
    monkeypatch.setattr("kvlab.regimes.training.perf_counter", iter([0, 120, 0, 60]).__next__)
    task, regime = Boxes(train_size=8, batch_size=4), Isolation()
    attached(regime, lm, task)
    fit(regime, task, max_epochs=3, enable_progress_bar=True)
    assert "Expected training time: about 8 min" in capsys.readouterr().out  # 2 to write, and 6 steps


def test_auto_budget_is_half_of_free_memory_and_capped_on_a_cpu(monkeypatch):
    monkeypatch.setattr("kvlab.engine.store.free_memory", lambda device: 20e9)
    assert [Store("auto").get_free_bytes(torch.device(name)) for name in ("cuda", "cpu")] == [10e9, 3e9]


def test_a_loss_that_is_not_finite_stops_the_run(lm):
    task, regime = Boxes(train_size=4), Isolation()
    next(iter(attached(regime, lm, task).adapter.weights.values())).data.fill_(torch.nan)
    with pytest.raises(KvlabError, match="loss is nan"):
        fit(regime, task)


@pytest.fixture
def saved(lm, tmp_path):
    reader = randomize(lm.with_adapter(AdapterSpec([1, 3], rank=4, view="op_only")))
    reader.adapter.save(tmp_path / "adapter", lm.blueprint)
    return reader, tmp_path


def test_a_saved_reader_reads_the_same_wherever_its_base_model_lies(saved, folder_of):
    reader, run = saved
    moved = kvlab.load(shutil.copytree(folder_of("llama"), run / "moved"), dtype="float32", device="cpu", adapter=run)
    assert torch.equal(moved.read(moved.write(MINE), TEXT).logits, reader.read(reader.write(MINE), TEXT).logits)
    assert kvlab.load(folder_of("llama"), dtype="bfloat16", adapter=run).adapter.spec.view == "op_only"


def test_a_wrong_or_damaged_adapter_is_refused_by_cause(saved, lm, folder_of):
    _, run = saved
    for other in (folder_of("mistral"), folder_of("llama", seed=1)):
        with pytest.raises(KvlabError, match="trained on another model"):
            kvlab.load(other, adapter=run)
    with pytest.raises(KvlabError, match="holds no kvlab adapter"):
        lm.with_adapter(run / "elsewhere")
    rule, weights = run / "adapter/kvlab.json", run / "adapter/adapter_model.safetensors"
    stored = json.loads(rule.read_text())
    for change, message in (({"layers": [1]}, "don't match"), ({"format": 2}, "Upgrade kvlab"), ({}, "damaged")):
        rule.write_text(json.dumps(stored | change))
        if not change:
            weights.write_bytes(weights.read_bytes()[:-9])
        with pytest.raises(KvlabError, match=message):
            lm.with_adapter(run)


def test_a_lora_target_that_matches_nothing_is_an_error(lm):
    with pytest.raises(KvlabError, match="Did you mean 'v_proj'"):
        Isolation(targets=["q_proj", "v_prj"]).prepare(lm.blueprint, Boxes(train_size=1))


def test_a_share_of_examples_is_shown_open(lm):
    regime = Isolation(open_share=0.25)
    attached(regime, lm, Boxes(train_size=12))
    sizes = sorted(len(example.visible_positions) == len(example.prompt) for example in regime.examples)
    assert sizes == [False] * 9 + [True] * 3
    with pytest.raises(KvlabError, match="share from 0 to 1"):
        Isolation(open_share=25)


def test_shuffling_keeps_every_cache_and_question_but_no_pair(lm):
    plain, shuffled, task = Isolation(), Shuffled(), Boxes(train_size=12)
    for regime in (plain, shuffled):
        regime.prepare(lm.blueprint, task)
    assert [example.tree.ids for example in shuffled.examples] == [example.tree.ids for example in plain.examples]
    assert set(list_prompts(shuffled)) == set(list_prompts(plain))
    assert all(one != other for one, other in zip(list_prompts(shuffled), list_prompts(plain), strict=True))
