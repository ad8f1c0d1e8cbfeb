"""What keeps a GPU busy, checked on any device: no host synchronization, and no operator for each variant."""

from collections import Counter
from contextlib import contextmanager

import pytest
import tiny
import torch
from prompts import DONORS, MINE, TEXT
from stock import close, differs
from test_training import attached
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import kvlab
from kvlab.engine import attention, variant_attention
from kvlab.engine.branching import Plan
from kvlab.engine.conditions import Scope
from kvlab.engine.generation import _GraphDecoder
from kvlab.engine.loading import inspect
from kvlab.engine.network import Network
from kvlab.engine.observers import Recorder
from kvlab.engine.reading import ReadPass
from kvlab.engine.training_step import TrainingStep
from kvlab.regimes.reader import Isolation
from kvlab.regimes.scratchpad import RunningState

SYNCHRONIZING_METHODS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}
SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero", "unique", "_unique", "masked_select", "equal")


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_boolean_index = name.startswith("index") and isinstance(args[1], list | tuple)
        has_boolean_index = has_boolean_index and any(getattr(index, "dtype", None) == torch.bool for index in args[1])
        self.counts["nonzero" if has_boolean_index else name] += 1
        return operator(*args, **(kwargs or {}))


class MethodCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))


@contextmanager
def forbid_synchronization():
    with MethodCounter() as methods, OperatorCounter() as operators:
        yield
    assert operators.counts.total() > 0
    assert not SYNCHRONIZING_METHODS & methods.counts.keys()
    assert not [name for name in operators.counts if name.startswith(SYNCHRONIZING_OPERATORS)]


@pytest.fixture
def gpu_call_size(monkeypatch):
    monkeypatch.setattr(variant_attention, "_MAX_CPU_COLUMNS", variant_attention._MAX_GPU_COLUMNS)


def build_variants(kind, cache, donor, count):
    """Return `count` variants, the same number of which start in each layer."""
    generator = torch.Generator().manual_seed(0)
    variants = []
    for index in range(count):
        layer, span = index % tiny.LAYERS, f"op[{index // tiny.LAYERS}]"
        direction = torch.randn(tiny.LAYERS, tiny.KV_HEADS, tiny.HEAD_DIM, generator=generator)
        residual = torch.randn(len(cache), tiny.HIDDEN, generator=generator)
        variants.append(
            {
                "transplant": cache.transplant(donor, span, layers=layer),
                "steer": cache.add(span, direction, parts="k", layers=layer, kv_heads=[1], ongoing=True),
                "knockout": cache.under(kvlab.cut(span, layers=layer, heads=[index % 3])),
                "residual": cache.under(kvlab.add_residual("read[-1]", residual, layers=layer)),
            }[kind]
        )
    return variants


KINDS = ["transplant", "steer", "knockout", "residual"]


@pytest.mark.parametrize("kind", KINDS)
def test_sweep_operator_count_is_independent_of_variant_count(kind, lm, gpu_call_size):
    cache, donor, counts = lm.write(MINE), lm.write(DONORS), []
    for variant_count in (2 * tiny.LAYERS, 7 * tiny.LAYERS):
        variants = build_variants(kind, cache, donor, variant_count)
        with OperatorCounter() as operators:
            lm.read_many(variants, TEXT)
            list(lm.score_many(variants, [[kvlab.Query(TEXT, [" key", " hat"])]] * len(cache)))
        counts.append(operators.counts)
    assert counts[0] == counts[1]
    assert sum(count for name, count in counts[0].items() if "scaled_dot_product" in name) == 2 * tiny.LAYERS


@pytest.mark.parametrize("call_size", [24, 1024])
def test_mixed_variants_in_one_call_equal_separate_reads(call_size, pair, monkeypatch):
    """A separate read overwrites its edited columns, and test_edits.py compares that with stock transformers."""
    lm = pair[0]
    monkeypatch.setattr(variant_attention, "_MAX_CPU_COLUMNS", call_size)
    cache, donor = lm.write(MINE), lm.write(DONORS)
    direction = donor.mean("op") - cache.mean("op")
    variants = [variant for kind in KINDS for variant in build_variants(kind, cache, donor, 6)]
    variants += [
        cache,
        cache.transplant(donor, "op").add("op[2:]", direction).add_noise(donor, "op[:4]").under(kvlab.window(12)),
        cache.add("state", direction[0], strength=3).transplant(donor.ablate("op"), "op", kv_heads=0, parts="k"),
        cache.ablate("state").remove("op[1]", kv_heads=[1]).under(kvlab.hide("state[2:]", layers=[1, 3])),
        cache.under(
            kvlab.only("op"), kvlab.set_residual(None, torch.ones(tiny.HIDDEN), layers=2, subspace=torch.eye(3, 64))
        ),
    ]
    settings = {"watch": ["op", "state", "read"], "residuals": "read[-2:]"}
    readings = lm.read_many(variants, TEXT, **settings)
    for variant, reading in zip(variants, readings, strict=True):
        expected = lm.read(variant, TEXT, **settings)
        close(reading.logits, expected.logits)
        close(reading.attention, expected.attention, 1e-5)
        close(reading.residuals, expected.residuals, 1e-3)
    differs(readings[-1].logits, readings[-5].logits)


def test_sweep_does_not_synchronize_between_layers(lm, monkeypatch):
    run, calls = ReadPass.run, []

    def run_checked(*args, **kwargs):
        calls.append(1)
        with forbid_synchronization():
            return run(*args, **kwargs)

    monkeypatch.setattr(ReadPass, "run", run_checked)
    cache, donor = lm.write(MINE), lm.write(DONORS)
    variants = [variant for kind in KINDS for variant in build_variants(kind, cache, donor, 4)]
    variants += [cache.add_noise(donor, "op"), cache.ablate("op"), cache.project("op", donor.mean("op")[0])]
    lm.read_many(variants, TEXT, watch="op", residuals="read")
    assert len(calls) == 1


@pytest.mark.parametrize("regime_class", [Isolation, RunningState])
def test_training_step_does_not_synchronize(regime_class, lm):
    regime = regime_class(layers="1-3")
    attached(regime, lm, kvlab.Boxes(train_size=4))
    step = TrainingStep(regime.build_features())
    with forbid_synchronization():
        step.compute_loss([3, 0, 2]).backward()


@pytest.mark.parametrize("max_scores", [2**26, 6 * 9 * 7, 6 * 9 * 2])
@pytest.mark.parametrize("mask_head_count", [0, 1, 6])
def test_gpu_attention_paths_equal_plain_attention(max_scores, mask_head_count, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_SCORES", max_scores)
    torch.manual_seed(0)
    query, (keys, values), members = torch.randn(5, 6, 3, 8), torch.randn(2, 5, 2, 9, 8), torch.rand(5, 9, 2).round()
    mask = torch.randn(5, mask_head_count, 3, 9) if mask_head_count else None
    bias = (
        torch.where(torch.arange(9) <= torch.arange(6, 9)[:, None], 0, -torch.inf)[None, None] if mask is None else mask
    )
    weights = (query @ keys.repeat_interleave(3, dim=1).mT * 0.3 + bias).softmax(-1)
    expected = weights @ values.repeat_interleave(3, dim=1)
    output, mass = attention.attend_with_explicit_weights(query, keys, values, members, mask, 0.3)
    close(output, expected, 1e-5)
    close(mass, weights @ members[:, None], 1e-5)
    close(attention.attend_with_folded_heads(query, keys, values, bias, 0.3), expected, 1e-5)


def test_non_cpu_paths_keep_every_tensor_on_the_device(folder_of):
    """The meta device takes a GPU's branches, rejects CPU operands, and has no values to synchronize on."""
    model_spec = inspect(folder_of("olmo3"), dtype="bfloat16", device="cpu")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_spec.config, dtype=torch.bfloat16, attn_implementation="kvlab")
    lm = kvlab.LanguageModel(model_spec, Network(model.requires_grad_(False)))
    cache, donor = lm.write(MINE, view=kvlab.only("op"), watch="op", residuals="op"), lm.write(DONORS)
    edit = kvlab.add_residual(None, torch.ones(tiny.HIDDEN), layers=1)
    variants = [cache.transplant(donor, "op", kv_heads=0), cache.add_noise(donor, "op"), cache.under(edit)]
    plan = Plan.from_queries(lm.reader, cache, [[kvlab.Query(TEXT)]] * len(cache))
    recorders = [Recorder(plan.scope, "op", "read") for _ in variants]
    hidden, _ = plan.read_pass.run(plan.variants(variants), recorders=recorders)
    assert (hidden.device.type, len(hidden)) == ("meta", len(variants))

    cache = kvlab.Conversation.start(lm, ["Box A contains the key.", "Box B."], view=kvlab.window(4)).cache
    lengths = [len(ids) for ids in cache.input_ids]
    scope = Scope(lm.writer, cache.prompts, lengths, lengths)
    layers = cache.entries.open_for_writing(lengths, 200).layers
    recorder = Recorder(scope, "sink", (), more=1)
    decoder = _GraphDecoder(lm.writer, layers, lengths, cache.conditions + edit.bind(scope), recorder, graph_key=())
    assert decoder.write([[5], []], lengths).shape == (2, tiny.HIDDEN)
