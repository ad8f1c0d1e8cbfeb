"""Load a model in two steps, so that bad input is refused before any weights are fetched."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from kvlab.engine import hardware
from kvlab.engine.architecture import Architecture
from kvlab.engine.attention import IMPLEMENTATION
from kvlab.engine.quantization import (
    CHOICES,
    WeightCounts,
    build_loading_arguments,
    count_weights,
    get_stored_quantization,
)
from kvlab.errors import KvlabError, require_choice
from kvlab.prompts.tokenizer import SpanTokenizer

_WORKING_ROOM = 1.1
_SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")

type DeviceMap = str | dict[str, Any] | None  # as transformers takes it

# On import, bitsandbytes warns that an optional inference kernel is missing. kvlab never uses that kernel.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in record.getMessage()
)


@dataclass(frozen=True)
class Blueprint:
    """All that is known of a model without its weights."""

    name: str
    revision: str | None
    config: Any
    architecture: Architecture
    tokenizer: SpanTokenizer
    dtype: torch.dtype
    device: torch.device
    quantization: str
    quantized_share: float  # of all weights
    device_map: DeviceMap = None

    def provenance(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "revision": self.revision,
            "dtype": hardware.format_dtype(self.dtype),
            "quantization": self.quantization,
            **({"quantized_share": round(self.quantized_share, 3)} if self.quantized_share else {}),
            "device": self.device.type,
        }


def inspect(
    name_or_path: str | Path,
    *,
    revision: str | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    quantization: str = "none",
    device_map: DeviceMap = None,
) -> Blueprint:
    """Fetch a model's config and tokenizer, and check that kvlab and this machine can run it."""
    name = str(name_or_path)
    require_choice("quantization", quantization, CHOICES)
    place = hardware.choose_device(device)
    precision = hardware.choose_dtype(dtype, place)
    config = _fetch_config(name, revision)
    architecture = Architecture.of(config)
    quantization = get_stored_quantization(name, config) or quantization
    counts = count_weights(config)
    if not isinstance(device_map, dict):
        require_choice("device_map", device_map or "auto", _SPREADS)
        device_map = device_map if place.type == "cuda" else None  # there is nothing to spread over
        _check_memory(name, counts, precision, place, quantization, spreads=bool(device_map))
    try:
        stock = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False, mistral_format=False)
    except (OSError, ValueError) as error:
        raise KvlabError(f"{name} has no usable tokenizer. Save one beside the model's config.json.") from error
    tokenizer = SpanTokenizer(stock, _get_context_length(config), config.bos_token_id)
    snapshot = None if Path(name).exists() else try_to_load_from_cache(name, "config.json", revision=revision)
    commit = Path(snapshot).parent.name if isinstance(snapshot, str) else revision
    share = 0.0 if quantization == "none" else counts.quantizable / counts.total
    return Blueprint(name, commit, config, architecture, tokenizer, precision, place, quantization, share, device_map)


def load_weights(blueprint: Blueprint) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            blueprint.name,
            revision=blueprint.revision,
            dtype=blueprint.dtype,
            device_map=blueprint.device_map or {"": blueprint.device},
            attn_implementation=IMPLEMENTATION,
            trust_remote_code=False,
            output_loading_info=True,
            **build_loading_arguments(blueprint.config, blueprint.quantization, blueprint.dtype),
        )
    except OSError as error:
        raise KvlabError(f"The weights of {blueprint.name} could not be loaded: {_first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise KvlabError(f"{blueprint.name} lacks the weight {missing[0]}. Use a whole causal language model.")
    if model.model.embed_tokens.weight.is_meta or model.lm_head.weight.is_meta:
        raise KvlabError("The device map offloads the embedding or the head. Add a card, or use quantization=nf4.")
    for module in model.modules():
        # bitsandbytes would repack NF4 weights for inference, after which their gradients are wrong.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    hardware.use_fastest_kernels(model)
    return model.eval().requires_grad_(False)


def _get_context_length(config: Any) -> int:
    """YaRN and linear RoPE scaling extend the context, and many configs still state the unscaled length."""
    stated, rope = config.max_position_embeddings, config.rope_parameters
    lengths = [
        int((scaling.get("factor") or 1) * (scaling.get("original_max_position_embeddings") or stated))
        for scaling in [rope, *rope.values()]  # OLMo-3 has one for each layer type
        if isinstance(scaling, dict) and scaling.get("rope_type") in ("yarn", "linear")
    ]
    return max([stated, *lengths])


def _fetch_config(name: str, revision: str | None) -> Any:
    try:
        raw, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        if "model_type" not in raw:
            raise OSError("It has no config.json that names a model_type.")
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except OSError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise KvlabError(
                f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run `hf auth login`."
            ) from error
        if isinstance(error.__cause__, RevisionNotFoundError) or (revision and _has_cached_config(name)):
            raise KvlabError(
                f"{name} has no revision {revision!r}, or it can't be reached. "
                "Give model.revision a branch, tag or commit of that model, or leave it out."
            ) from error
        raise KvlabError(
            f"The model {name} can't be found or reached. Check the name or folder and your connection; "
            "for a gated or private model, get access on huggingface.co and run `hf auth login`."
        ) from error
    except ValueError as error:
        raise KvlabError(f"The architecture of {name} is not supported: {_first_line(error)}") from error


def _has_cached_config(name: str) -> bool:
    return not Path(name).exists() and isinstance(try_to_load_from_cache(name, "config.json"), str)


def _check_memory(
    name: str, counts: WeightCounts, dtype: torch.dtype, device: torch.device, quantization: str, spreads: bool
) -> None:
    places = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] if spreads else [device]
    needed, free = _WORKING_ROOM * counts.compute_bytes(dtype, quantization), sum(map(hardware.free_memory, places))
    if needed > free:
        nf4_fits = _WORKING_ROOM * counts.compute_bytes(dtype, "nf4") <= free
        fix = "Use quantization=nf4" if nf4_fits else "Use a machine with more memory"
        fix += ", device_map=auto" * (not spreads and torch.cuda.device_count() > 1)
        raise KvlabError(
            f"{name} needs about {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB of {device.type} memory is free. "
            f"{fix}, or a smaller model such as model=smollm2_360m."
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]
