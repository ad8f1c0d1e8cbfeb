"""Which model is really loaded: its weights, revision, quantization and context."""

import json
import shutil

import huggingface_hub
import pytest
import tiny
import torch
from commands import SMALL, command, metrics, typed
from prompts import MINE, TEXT
from stock import Stock, close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvlab
from kvlab import KvlabError
from kvlab.engine.adapter import AdapterSpec

HUB_NAME, COMMITS = "kvlab-tests/tiny", ("a" * 40, "b" * 40)


def save_copy(source, directory, change=0.0, **settings):
    """Save the model again, with a rank-one update of one layer whose relative size is `change`."""
    model = AutoModelForCausalLM.from_pretrained(source, **settings)
    if change:
        weight = model.model.layers[2].self_attn.v_proj.weight.data
        left, right = (torch.randn(size, generator=torch.Generator().manual_seed(0)) for size in weight.shape)
        weight += change * weight.std() * torch.outer(left, right)
    model.save_pretrained(directory)
    tiny.small_tokenizer().save_pretrained(directory)
    return directory


def save_adapter(lm, directory):
    lm.with_adapter(AdapterSpec([3])).adapter.save(directory, lm.blueprint)
    return directory


@pytest.mark.parametrize("trained", [{"dtype": "float32"}, {"dtype": "bfloat16", "quantization": "nf4"}])
def test_adapter_opens_on_its_model_alone_in_any_precision(trained, folder_of, tmp_path):
    base = folder_of("llama")
    adapter = save_adapter(kvlab.load(base, **trained), tmp_path / "adapter")
    copies = [base, save_copy(base, tmp_path / "half", dtype=torch.float16)]
    fine_tune = save_copy(base, tmp_path / "fine_tune", change=0.03)
    for dtype, quantization in [("float32", "none"), ("bfloat16", "none"), ("float16", "nf4"), ("float32", "int8")]:
        for directory in copies:
            assert kvlab.load(directory, adapter=adapter, dtype=dtype, quantization=quantization).adapter
        with pytest.raises(KvlabError, match="trained on another model"):
            kvlab.load(fine_tune, adapter=adapter, dtype=dtype, quantization=quantization)


@pytest.fixture
def hub_repository(folder_of, tmp_path, monkeypatch):
    """An offline hub cache with two commits of one model, and main at the first."""
    repository = tmp_path / "hub" / f"models--{HUB_NAME.replace('/', '--')}"
    for commit, change in zip(COMMITS, (0, 0.5), strict=True):
        save_copy(folder_of("llama"), repository / "snapshots" / commit, change)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMITS[0])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository


def test_run_and_resume_keep_the_revision_after_main_moves(hub_repository, tmp_path):
    run = command("train", tmp_path / "run", f"model.name_or_path={HUB_NAME}", *SMALL, "interventions.payload=null")
    unfinished = shutil.copytree(run, tmp_path / "unfinished", ignore=shutil.ignore_patterns("re*", "fig*", "ex*"))
    (hub_repository / "refs/main").write_text(COMMITS[1])
    typed("train", f"resume={unfinished}")
    for directory in (unfinished, command("evaluate", tmp_path / "again", f"run={run}", "with_base=true")):
        assert json.loads((directory / "results.json").read_text())["provenance"]["revision"] == COMMITS[0]
        assert metrics(directory) == metrics(run)
    assert kvlab.load(HUB_NAME, adapter=run).blueprint.revision == COMMITS[0]


def test_wrong_revision_is_named(hub_repository):
    with pytest.raises(KvlabError, match="has no revision 'v9'"):
        kvlab.load(HUB_NAME, revision="v9")


def test_8_bit_checkpoint_is_recorded_and_ignores_its_batch(folder_of, tmp_path):
    settings = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)
    lm = kvlab.load(save_copy(folder_of("llama"), tmp_path, quantization_config=settings), dtype="float32")
    alone, together = (lm.read(lm.write(prompts), TEXT).logits[0] for prompts in (MINE[:1], MINE))
    close(alone, together, 0.05)
    assert lm.blueprint.provenance()["quantization"] == "int8"


def test_4_bit_checkpoint_is_recorded_and_takes_an_adapter_of_the_original(folder_of, lm, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    directory = save_copy(folder_of("llama"), tmp_path / "model", quantization_config=settings)
    loaded = kvlab.load(directory, quantization="nf4", adapter=save_adapter(lm, tmp_path / "adapter"))
    assert loaded.blueprint.provenance()["quantization"] == "fp4"


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
def test_other_quantization_is_refused_by_name(method, folder_of, tmp_path, no_weights):
    config = json.loads((folder_of("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
    with pytest.raises(KvlabError, match=f"quantized with {method.upper()}"):
        kvlab.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantized_share_equals_that_of_the_loaded_weights(family, folder_of):
    lm = kvlab.load(folder_of(family), quantization="nf4")
    packed_count = sum(
        weight.quant_state.shape.numel() for weight in lm.model.parameters() if weight.dtype == torch.uint8
    )
    expected = packed_count / Stock(folder_of(family)).model.num_parameters()
    assert lm.blueprint.provenance()["quantized_share"] == pytest.approx(expected, abs=1e-3)
    assert f"{expected:.0%} of weights in nf4" in repr(lm)


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    tiny.save_model(tmp_path, "qwen3", tiny.small_tokenizer(), rope_parameters=rope, max_position_embeddings=32)
    lm, stock = kvlab.load(tmp_path, dtype="float32"), Stock(tmp_path)
    cache = lm.write({"a": " key" * 100})
    close(lm.read(cache, " hat").logits[0], stock.plain(cache.input_ids[0] + stock.ids(" hat"))[-1])
    with pytest.raises(KvlabError, match="context holds 128"):
        lm.write({"a": " key" * 128})
