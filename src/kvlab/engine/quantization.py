"""Which quantization a model gets, from the request or from its checkpoint, and the size that results."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from kvlab.engine.hardware import format_dtype
from kvlab.errors import KvlabError

CHOICES = ("none", "nf4", "int8")
# With block scales, a 4-bit weight takes a little over half a byte.
_BYTES_PER_WEIGHT = {"nf4": 0.57, "fp4": 0.57, "int8": 1.0}
# Outlier columns are chosen for a whole batch, which would let one prompt change another's result.
_INT8_SETTINGS = {"llm_int8_threshold": 0.0}


class WeightCounts(NamedTuple):
    total: int
    quantizable: int

    def compute_bytes(self, dtype: torch.dtype, quantization: str) -> float:
        quantized_bytes = self.quantizable * _BYTES_PER_WEIGHT.get(quantization, dtype.itemsize)
        return (self.total - self.quantizable) * dtype.itemsize + quantized_bytes


def get_stored_quantization(name: str, config: Any) -> str | None:
    """Return the quantization that the checkpoint was saved in, or None. It overrides any request.

    Raises:
        KvlabError: If that is not one of bitsandbytes'.
    """
    settings = _get_stored_settings(config) or getattr(config, "quantization", None)  # the latter is MLX's
    if not settings:
        return None
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    if settings.get("load_in_8bit"):
        return "int8"
    method = str(settings.get("quant_method", "MLX")).upper()
    raise KvlabError(
        f"{name} is quantized with {method}, which kvlab can't run or train through. "
        "Use the unquantized checkpoint, with quantization=nf4 if it is too large."
    )


def count_weights(config: Any) -> WeightCounts:
    """Only linear layers are quantized: embeddings, the head and fused experts are not."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(deepcopy(config))
    skipped = _get_stored_settings(config).get("llm_int8_skip_modules")
    linear_layers = [
        module
        for name, module in skeleton.model.named_modules(prefix="model")
        if isinstance(module, nn.Linear) and should_convert_module(name, skipped)
    ]
    total = sum(parameter.numel() for parameter in skeleton.parameters())
    return WeightCounts(total, sum(module.weight.numel() for module in linear_layers))


def build_loading_arguments(config: Any, quantization: str, dtype: torch.dtype) -> dict[str, Any]:
    """Return the arguments of `from_pretrained`, which ignores a `quantization_config` if the checkpoint has one."""
    if quantization == "none":
        return {}
    settings: dict[str, Any] = {"load_in_8bit": True, **_INT8_SETTINGS}
    if quantization != "int8":
        compute_dtype = format_dtype(dtype)
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": quantization, "bnb_4bit_compute_dtype": compute_dtype}
    if stored_settings := _get_stored_settings(config):
        config = deepcopy(config)
        config.quantization_config = stored_settings | settings
        return {"config": config}
    return {"quantization_config": BitsAndBytesConfig(**settings)}


def _get_stored_settings(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})
