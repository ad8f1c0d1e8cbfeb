"""A replayed graph equals the eager path. Without a GPU, a `make_fx` trace takes the place of the CUDA graph."""

from types import SimpleNamespace

import lightning
import pytest
import tiny
import torch
from prompts import DONORS, MINE, TEXT
from stock import Stock, close
from test_training import attached, randomize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

import kvlab
from kvlab.engine import cuda_graph
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.cuda_graph import GraphCache
from kvlab.engine.training_step import TrainingStep
from kvlab.regimes.reader import Isolation, Ord
from kvlab.regimes.scratchpad import FinalAnswer, RunningState

CUDA_PARAM = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")]
)
pytestmark = [
    pytest.mark.parametrize("device", ["cpu", CUDA_PARAM]),
    pytest.mark.filterwarnings("error:CUDA graphs are disabled"),
]
DENSE_FAMILIES = [family for family in tiny.FAMILIES if family not in ("mixtral", "qwen3_moe")]


def trace_graph(function, device, pool):
    """Like a CUDA graph, a trace keeps every Python value and tensor address that it saw, and cannot synchronize."""
    structures = []

    def run_flat():
        leaves, structure = tree_flatten(function())
        structures.append(structure)
        return leaves

    trace = make_fx(run_flat)()
    return lambda: tree_unflatten(torch.no_grad()(trace)(), structures[0]), pool, 0


@pytest.fixture
def graphs(device, monkeypatch):
    """Count captures and replays. `graphs.compare(job)` returns the results of `job` without graphs and with them."""
    capture_graph = cuda_graph.capture_graph if device == "cuda" else trace_graph
    state = SimpleNamespace(capture_count=0, replay_count=0, enabled=True)

    def count_capture(*args):
        replay, *others = capture_graph(*args)
        state.capture_count += 1

        def count_replay():
            state.replay_count += 1
            return replay()

        return count_replay, *others

    def compare(job):
        state.enabled = False
        expected = job()
        state.enabled = True
        return expected, job()

    monkeypatch.setattr(cuda_graph, "capture_graph", count_capture)
    monkeypatch.setattr(cuda_graph, "supports_graphs", lambda _: state.enabled)
    state.compare = compare
    return state


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_decoding_with_views_live_edits_and_early_stops(family, device, folder_of, graphs):
    lm = kvlab.load(folder_of(family), dtype="float32", device=device)
    generator = torch.Generator().manual_seed(0)
    key_direction = torch.randn(len(MINE), tiny.LAYERS, tiny.KV_HEADS, tiny.HEAD_DIM, generator=generator)
    residual, subspace = torch.randn(2, len(MINE), tiny.HIDDEN, generator=generator)
    cache = lm.write(MINE).ablate("op", lm.write(DONORS)).add("op", key_direction, parts="k", layers=1, ongoing=True)
    cache = lm.extend(cache, {"lead": TEXT})
    settings = {
        "max_new_tokens": 9,
        "temperature": 1,
        "view": kvlab.window(14) & kvlab.hide("note", heads=[1], layers=[0, 2]),
        "edits": [
            kvlab.add_residual(None, residual, layers=2),
            kvlab.set_residual(None, residual[0], layers=3, subspace=subspace),
        ],
        "watch": "op",
    }
    graphs.enabled = False
    lm.model.generation_config.eos_token_id = [lm.grow(cache, "reply", **settings).input_ids[0][-5]]
    expected, actual = graphs.compare(lambda: lm.grow(cache, "reply", **settings))
    assert graphs.capture_count == (family in DENSE_FAMILIES)
    assert graphs.replay_count >= 4 * graphs.capture_count
    assert actual.input_ids == expected.input_ids
    assert len({len(positions) for positions in expected.positions("reply")}) > 1
    for measure in (
        lambda grown: lm.read(grown, TEXT).logits,
        lambda grown: grown.observed.attention["op"],
        lambda grown: lm.read(lm.extend(grown, {"more": TEXT}), TEXT).logits,
    ):
        torch.testing.assert_close(measure(actual), measure(expected), atol=2e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_small_writes_of_a_recurring_shape_equal_stock(family, device, folder_of, graphs):
    lm, stock = kvlab.load(folder_of(family), dtype="float32", device=device), Stock(folder_of(family))
    for index, word in enumerate(kvlab.Boxes.VOCABULARY[:6]):
        cache = lm.write([f"{TEXT} {word}" * 2 + " and" * (index % 3), f"Box B {word}"])
        for ids, logits in zip(cache.input_ids, lm.read(cache, TEXT).logits, strict=True):
            close(logits.cpu(), stock.plain(ids + stock.ids(TEXT))[-1], 2e-3)
    assert (graphs.capture_count, graphs.replay_count) == (1, 3)


def test_conversation_reuses_its_graph_with_other_edits_and_spans(device, folder_of, graphs):
    lm = kvlab.load(folder_of("llama"), dtype="float32", device=device)
    lm.model.generation_config.eos_token_id = []
    systems = [{"goal": "Box A " * 130, "notes": "the key"}, {"goal": "Box B " * 120, "notes": "the hat and the pen"}]

    def run_branches():
        start, results = kvlab.Conversation.start(lm, systems), []
        for index, span in enumerate(["goal", "notes", "goal"]):
            edit = kvlab.add_residual(None, torch.linspace(-index, 1, tiny.HIDDEN), layers=1)
            branch = start.under(kvlab.window(50 + 40 * index))
            branch = branch.reply("Box" + " A" * index, max_new_tokens=5, edits=[edit], watch=span)
            results.append((branch.replies, branch.attention[span]))
        return zip(*results, strict=True)

    (expected_replies, expected_gar), (replies, gar) = graphs.compare(run_branches)
    assert (graphs.capture_count, graphs.replay_count) == (1, 14)
    assert replies == expected_replies
    torch.testing.assert_close(gar, expected_gar, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("quantization", "capture_count"), [("none", 1), ("nf4", 1), ("int8", 0)])
def test_decoding_with_adapter_on_quantized_weights(quantization, capture_count, device, folder_of, graphs):
    if (quantization, device) == ("nf4", "cpu"):
        pytest.skip("make_fx cannot trace NF4 weights")
    base = kvlab.load(folder_of("llama"), dtype="float32", device=device, quantization=quantization)
    lm = randomize(base.with_adapter(AdapterSpec(range(tiny.LAYERS))))
    expected, actual = graphs.compare(lambda: lm.generate(lm.write(MINE), TEXT, max_new_tokens=6))
    assert (actual, graphs.capture_count) == (expected, capture_count)


def test_kept_graph_is_not_used_after_a_hook_or_a_weight_changes(device, folder_of, graphs):
    lm, calls = kvlab.load(folder_of("llama"), dtype="float32", device=device), []
    start, mlp = kvlab.Conversation.start(lm, ["Box A"]), lm.model.model.layers[1].mlp
    original = start.reply(TEXT, max_new_tokens=6).replies
    mlp.down_proj.weight.data = -3 * mlp.down_proj.weight.data
    expected, actual = graphs.compare(lambda: start.reply(TEXT, max_new_tokens=6).replies)
    assert actual == expected != original
    assert graphs.capture_count == 2
    mlp.register_forward_hook(lambda *_: calls.append(1))
    start.reply(TEXT, max_new_tokens=6)
    assert len(calls) == 7


def build_code_task():
    """Examples of unequal lengths, so that batches are padded."""
    return kvlab.Code(train_size=12, batch_size=3, vocabulary=[1, 22, 333, 45, 6, 78], instruction="Box and Box")


def assert_replayed_gradients_match(lm, regime, graphs, tolerance):
    reader = randomize(attached(regime, lm, build_code_task()))
    weights = list(reader.adapter.weights.values())
    step = TrainingStep(regime.build_features())

    def compute_gradient(indices):
        loss = step.compute_loss(indices)
        return loss.detach(), torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])

    for indices in [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11], [2, 7, 4], [11, 0, 5]]:
        expected, actual = graphs.compare(lambda indices=indices: compute_gradient(indices))
        for value, reference in zip(actual, expected, strict=True):
            assert (value - reference).norm() <= tolerance * reference.norm()
        for weight in weights:
            weight.data.mul_(1.1)
    assert graphs.replay_count >= 3


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_training_step_on_each_family(family, device, folder_of, graphs):
    lm = kvlab.load(folder_of(family), dtype="float32", device=device)
    assert_replayed_gradients_match(lm, Isolation(layers="2-3", open_share=0.25), graphs, 1e-4)


@pytest.mark.parametrize(
    "build_regime",
    [Ord, RunningState, lambda: FinalAnswer(layers="2-3"), lambda: Isolation(checkpoint_activations=True)],
    ids=["ord", "running_state", "final_answer", "checkpoint_activations"],
)
def test_training_step_in_each_regime(build_regime, device, folder_of, graphs):
    lm = kvlab.load(folder_of("llama"), dtype="float32", device=device)
    assert_replayed_gradients_match(lm, build_regime(), graphs, 1e-4)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_training_step_in_bfloat16(quantization, device, folder_of, graphs):
    if (quantization, device) == ("nf4", "cpu"):
        pytest.skip("make_fx cannot trace NF4 weights")
    lm = kvlab.load(folder_of("llama"), dtype="bfloat16", device=device, quantization=quantization)
    assert_replayed_gradients_match(lm, Isolation(), graphs, 0.05)


def test_fit_with_accumulation_and_features_beyond_the_budget(device, folder_of, graphs):
    lm = kvlab.load(folder_of("llama"), dtype="float32", device=device)

    def train():
        regime, task = Isolation(layers="2-3", learning_rate=0.01, warmup_steps=0), build_code_task()
        attached(regime, lm, task, memory_gb=5e-5)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=3, accumulate_grad_batches=2, **quiet)
        trainer.fit(regime, datamodule=task)
        return regime.losses

    expected, actual = graphs.compare(train)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert len(actual) == 12
    assert graphs.replay_count >= 8


def test_wrong_graph_never_returns_a_result(device, graphs):
    cache, values = GraphCache(torch.device(device), torch.float32), torch.ones(3, device=device)

    def scale(factor):
        """The key omits `factor`, so a graph keeps the value that it was captured with."""
        return cache.run(lambda inputs: inputs[0] * factor, (values,), key="scale").tolist()

    assert scale(2) == [2] * 3
    with pytest.warns(UserWarning, match="a replay differed from the eager result"):
        assert scale(3) == [3] * 3
    assert scale(4) == [4] * 3
    assert (graphs.capture_count, graphs.replay_count) == (1, 1)


def test_failed_capture_falls_back_to_eager(device, graphs):
    cache = GraphCache(torch.device(device), torch.float32)

    def add_sum(value):
        values = torch.full((2,), value, device=device)
        return cache.run(lambda inputs: inputs[0] + inputs[0].sum().item(), (values,), key="add_sum").tolist()

    with pytest.warns(UserWarning, match="capture failed"):
        assert add_sum(1.0) == [3, 3]
    assert add_sum(2.0) == [6, 6]
    assert torch.randn(2, device=device).isfinite().all()


def test_graphs_are_dropped_if_they_leave_too_little_memory(device, graphs, monkeypatch):
    monkeypatch.setattr(cuda_graph, "free_memory", lambda _: -1)
    cache, values = GraphCache(torch.device(device), torch.float32), torch.ones(2, device=device)
    with pytest.warns(UserWarning, match="too little GPU memory"):
        results = [cache.run(lambda inputs: inputs[0] + 1, (values,), key="add").tolist() for _ in range(3)]
    assert results == [[2, 2]] * 3
    assert graphs.replay_count == 0
