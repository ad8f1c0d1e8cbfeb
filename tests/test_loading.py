import pytest
import tiny
import torch
from huggingface_hub.errors import GatedRepoError
from prompts import MINE, TEXT
from stock import close
from transformers import AutoConfig, AutoModelForCausalLM, MistralConfig, MixtralConfig

import kvlab
from kvlab import KvlabError
from kvlab.engine import hardware, loading
from kvlab.engine.quantization import count_weights


@pytest.mark.parametrize("family", ["gpt2", "mamba", "qwen3_next", "gemma2"])
def test_an_unsupported_architecture_is_refused_by_name(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(KvlabError, match=rf"{family}\) is not supported"):
        kvlab.load(tmp_path)


def test_a_missing_model_gets_a_short_message(tmp_path):
    for name in (tmp_path / "nowhere", tmp_path):
        with pytest.raises(KvlabError, match="can't be found or reached"):
            kvlab.load(name)


def test_a_gated_model_gets_the_fix(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(loading.PreTrainedConfig, "get_config_dict", refuse)
    with pytest.raises(KvlabError, match=r"is gated.*huggingface.co/some/model.*hf auth login"):
        kvlab.load("some/model")


def test_a_model_too_large_is_refused_from_its_config_alone(tmp_path, monkeypatch):
    MistralConfig().save_pretrained(tmp_path)
    monkeypatch.setattr(hardware, "free_memory", lambda device: 8e9)
    with pytest.raises(KvlabError, match=r"needs about 15.9 GB, but 8.0 GB .* Use quantization=nf4"):
        kvlab.load(tmp_path, dtype="bfloat16")


def test_nf4_is_known_not_to_shrink_fused_experts():
    assert 4e9 < count_weights(MistralConfig()).compute_bytes(torch.bfloat16, "nf4") < 5e9
    assert count_weights(MixtralConfig()).compute_bytes(torch.bfloat16, "nf4") > 90e9


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_default_dtype_is_what_the_processor_does_natively(native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert hardware.choose_dtype("auto", torch.device("cpu")) == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("name", "layer"), [("AMD EPYC", hardware.OneDnnLinear), ("Intel Xeon", torch.nn.Linear)])
def test_each_makers_processor_gets_its_faster_matmul_and_stock_gradients(name, layer, folder_of, monkeypatch):
    processor = {**torch.cpu.get_capabilities(), "architecture": "x86_64", "cpu_name": name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    ours = kvlab.load(folder_of("qwen2"), dtype="float32", device="cpu").model
    assert {type(module) for module in ours.modules() if isinstance(module, torch.nn.Linear)} == {layer}

    stock = AutoModelForCausalLM.from_pretrained(folder_of("qwen2"), dtype=torch.float32)
    inputs = torch.randn(2, 5, tiny.HIDDEN, generator=torch.Generator().manual_seed(0), requires_grad=True)
    logits = [model(inputs_embeds=inputs).logits for model in (ours, stock)]
    close(*logits)
    close(*(torch.autograd.grad(each.square().mean(), inputs)[0] for each in logits))


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_default_device_is_the_best_one_present(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert hardware.choose_device("auto").type == expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_stays_near_float32_and_its_candidates_do_not_tie(family, folder_of, pair_of):
    half, full = kvlab.load(folder_of(family), dtype="bfloat16", device="cpu"), pair_of(family)[0]
    candidates = [f" {word}" for word in kvlab.Boxes.VOCABULARY]
    rough, exact = (lm.score(lm.write(MINE).ablate("op"), TEXT, candidates) for lm in (half, full))
    assert rough.dtype == torch.float32 and len(rough.unique()) == rough.numel()
    assert (rough - exact).abs().mean() < 0.2


def test_a_real_model_equals_stock_transformers():
    from stock import Stock

    lm, stock = kvlab.load(tiny.SMOLLM, dtype="float32", device="cpu"), Stock(tiny.SMOLLM, dtype=torch.float32)
    cache = lm.write(MINE)
    for ids, logits in zip(cache.input_ids, lm.read(cache, TEXT).logits, strict=True):
        close(logits, stock.plain(ids + stock.ids(TEXT))[-1], 5e-4)  # fp32 rounding over 30 layers, on logits near 25
    assert len(lm.blueprint.revision) == 40
