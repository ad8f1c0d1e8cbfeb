"""Tiny random models of every supported family, and the tokenizers that go with them."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast

from kvlab import Boxes

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEADS, KV_HEADS, HEAD_DIM, HIDDEN = 4, 4, 2, 16, 64
WINDOW = 9  # shorter than the test prompts

_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": WINDOW}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3 | {"rope_theta": 1e4, "original_max_position_embeddings": 32}},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 3},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": _MIXED | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "olmo3": _MIXED
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            "full_attention": _YARN | {"rope_theta": 1e4},
        }
    },
}


def package_file(package, path):
    return Path(find_spec(package).origin).parent / path


def chat_template(name):
    return package_file("trl", f"chat_templates/{name}.jinja").read_text()


def small_tokenizer():
    """Byte-level BPE in which each word of the boxes task is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = " ".join(["", *Boxes.VOCABULARY, *Boxes.NAMES, "now contains the contents of and Box"])
    trainer = trainers.BpeTrainer(
        special_tokens=specials, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([words, "Box", "Swap"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=specials[1], eos_token=specials[2], chat_template=chat_template("smollm2")
    )


def mistral_tokenizer(folder):
    """The real tokenizer of Mistral-7B-v0.3, from its makers' package."""
    source = package_file("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3")
    shutil.copy(source, folder / "tokenizer.model")
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True, legacy=False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["[INST]", "[/INST]"]})
    tokenizer.chat_template = chat_template("mistral_7b_v0_3")
    return tokenizer


def save_model(folder, family, tokenizer, seed=0, **settings):
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN,
        "intermediate_size": 128,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,  # large enough that attention is far from uniform
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **shape | FAMILIES.get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
