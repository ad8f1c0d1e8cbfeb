"""What only a CUDA card can show. KVLAB_TEST_DEVICE=cpu runs the same checks without one."""

import os
from contextlib import nullcontext

import pytest
import tiny
import torch
from commands import SMALL, command, metrics
from stock import Stock
from test_training import attached, our_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvlab
from kvlab.analysis.metrics import matching
from kvlab.regimes.reader import Isolation

DEVICE = os.environ.get("KVLAB_TEST_DEVICE", "cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="no card")]
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")

PROMPT = {"state": "Box A contains the key.\nBox B contains the hat.\n", "op": "Swap Box A and Box B.\n"}
ASK = "Box A now contains the"


def fused_only():
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    return sdpa_kernel(kernels) if DEVICE == "cuda" else nullcontext()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "olmo3"])
def test_bf16_is_as_close_to_fp32_as_stock_bf16_is(family, folder_of):
    lm = kvlab.load(folder_of(family), dtype="bfloat16", device=DEVICE)
    cache = lm.write(PROMPT)
    exact, rounded = Stock(folder_of(family)), Stock(folder_of(family), dtype=torch.bfloat16)
    ids = cache.input_ids[0] + exact.ids(ASK)
    theirs = rounded.model.to(DEVICE)(torch.tensor([ids], device=DEVICE)).logits[0, -1].float().cpu()
    truth = exact.plain(ids)[-1]
    assert (lm.read(cache, ASK).logits[0].cpu() - truth).norm() < 2 * (theirs - truth).norm()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_masks_and_attention_mass_on_the_fused_kernels(family, folder_of):
    lm, stock = kvlab.load(folder_of(family), dtype="float32", device=DEVICE), Stock(folder_of(family))
    with fused_only():
        cache = lm.write([PROMPT, {"state": "Hi.\n", "op": "Swap.\n"}], view=kvlab.window(12))
        reading = lm.read(cache, ASK, view=kvlab.hide("op[0]", heads=[1]) & kvlab.window(12), watch="op")
    op, start = cache.positions("op")[0], len(cache.input_ids[0])

    def blocked(layer, head, i, j):
        return (j > 0 and i - j >= 12) or (head == 1 and j == op[0] and i >= start)

    expected = stock.run(cache.input_ids[0] + stock.ids(ASK), blocked=blocked)
    torch.testing.assert_close(reading.logits[0].cpu(), expected.logits[-1], atol=2e-3, rtol=0)
    mass = expected.attention[:, :, start:][..., op].sum(-1).mean(-1)
    torch.testing.assert_close(reading.attention["op"][0].cpu(), mass, atol=1e-4, rtol=0)


def test_a_hidden_entry_has_no_effect_at_all_in_bf16(folder_of):
    lm = kvlab.load(folder_of("llama"), dtype="bfloat16", device=DEVICE)
    with fused_only():
        cache = lm.write(PROMPT)
        loud = cache.add("state", torch.full((tiny.LAYERS, tiny.KV_HEADS, tiny.HEAD_DIM), 100.0))
        assert torch.equal(*(lm.read(each, ASK, only="op").logits for each in (cache, loud)))
        assert lm.generate(cache, ASK, only="op") == lm.generate(loud, ASK, only="op")
        assert not torch.equal(*(lm.read(each, ASK).logits for each in (cache, loud)))


def test_long_answers_score_the_same_every_time(folder_of):
    lm = kvlab.load(folder_of("llama"), dtype="float32", device=DEVICE)
    cache, answers = lm.write([PROMPT] * 8), [f" {word} and so on" * 8 for word in kvlab.Boxes.VOCABULARY]
    first, *later = (lm.score(cache, ASK, answers) for _ in range(10))
    assert all(torch.equal(first, each) for each in later)


def adapter_gradient(lm):
    reader = attached(regime := Isolation(), lm, kvlab.Boxes(train_size=2))
    for weight in reader.adapter.weights.values():
        weight.data.copy_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)))
    return torch.cat([gradient.flatten().cpu() for gradient in our_gradients(regime, reader)[1].values()])


def test_nf4_gradients_are_those_of_the_dequantized_weights(folder_of):
    from bitsandbytes.functional import dequantize_4bit

    packed, plain = (
        kvlab.load(folder_of("llama"), dtype="float32", device=DEVICE, quantization=kind) for kind in ("nf4", "none")
    )
    for name, weight in packed.model.named_parameters():
        if hasattr(weight, "quant_state"):
            plain.model.get_parameter(name).copy_(dequantize_4bit(weight.data, weight.quant_state))
    assert torch.cosine_similarity(adapter_gradient(packed), adapter_gradient(plain), dim=0) > 0.999


def test_a_run_trains_and_opens_again(model, tmp_path):
    run = command("train", tmp_path / "run", model, *SMALL, f"device={DEVICE}", "quantization=nf4")
    assert metrics(command("evaluate", tmp_path / "again", f"run={run}", f"device={DEVICE}")) == metrics(run)


@two_cards
def test_layers_on_two_cards_give_the_gradients_of_one(folder_of):
    places = {f"model.layers.{layer}": layer // 2 for layer in range(tiny.LAYERS)}
    places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    spread, whole = (kvlab.load(folder_of("llama"), dtype="float32", device_map=each) for each in (places, None))
    torch.testing.assert_close(adapter_gradient(spread), adapter_gradient(whole), atol=1e-4, rtol=1e-3)


@two_cards
def test_two_cards_train_as_one_does(model, tmp_path):
    one, two = (
        matching(
            metrics(command("train", tmp_path / name, model, *SMALL, "model.dtype=float32", f"trainer={name}")),
            metric="logit_diff",
        )
        for name in ("gpu", "ddp")
    )
    assert [row["value"] for row in two] == pytest.approx([row["value"] for row in one], abs=1e-2)
