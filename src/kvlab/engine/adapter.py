"""An adapted network is a second tree of modules that shares the base model's weights and adds a peft LoRA.

The base model's own modules are never wrapped, so there is no gate to set or forget: a reader can't reach a cache.
"""

import json
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from kvlab.engine.architecture import Architecture
from kvlab.engine.loading import Blueprint
from kvlab.engine.network import Network
from kvlab.errors import KvlabError, require_choice, require_count
from kvlab.files import FORMAT, read_versioned, replacing, write_json

_MAX_RANK = 8192
_RULE = "kvlab.json"
_WEIGHTS = "adapter_model.safetensors"
ATTENTION_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP_TARGETS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class AdapterSpec:
    """What peft's files leave out, above all the `rows` that the adapter acts on: the read ones, or all."""

    layers: Sequence[int]
    rank: int = 16
    alpha: float = 32
    targets: Sequence[str] = ATTENTION_TARGETS
    rows: str = "read"
    view: str = "open"  # the task's view that it was trained under
    roles: Sequence[str] = ()  # of the questions that it was trained on, where they were recorded
    seen: Sequence[str] = field(default=(), repr=False)  # fingerprints of the examples used in training

    @property
    def writes(self) -> bool:
        return self.rows == "all"

    def check(self, architecture: Architecture) -> None:
        require_count("The LoRA rank", self.rank, most=_MAX_RANK)
        require_choice("row rule", self.rows, ["read", "all"])
        architecture.layers(self.layers)
        if not self.targets or isinstance(self.targets, str):
            raise KvlabError("Give the LoRA targets as a list, such as [q_proj,v_proj].")
        for target in self.targets:
            require_choice(
                "LoRA target", target, ATTENTION_TARGETS + (() if architecture.has_experts else _MLP_TARGETS)
            )


class Adapter:
    def __init__(self, base: Network, spec: AdapterSpec) -> None:
        from peft import LoraConfig, get_peft_model  # slow to import, and base models don't need it

        spec.check(base.architecture)
        self.spec, self.base = spec, base
        leaves = [module for module in base.model.modules() if next(module.children(), None) is None]
        shared = {id(part): part for part in [*leaves, *base.model.parameters()]}
        config = LoraConfig(
            r=spec.rank,
            lora_alpha=spec.alpha,
            target_modules=list(spec.targets),
            layers_to_transform=list(spec.layers),
            task_type="CAUSAL_LM",
        )
        self.peft: Any = get_peft_model(deepcopy(base.model, shared), config).eval()
        self.network = Network(self.peft.get_base_model())
        named = self.peft.named_parameters()
        self.weights: dict[str, nn.Parameter] = {
            name.replace(".default", ""): weight for name, weight in named if "lora_" in name
        }

    def save(self, folder: Path, blueprint: Blueprint) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.peft.peft_config["default"].save_pretrained(folder)
        with replacing(folder / _WEIGHTS) as draft:
            draft.write_bytes(
                save({name: weight.detach().cpu() for name, weight in self.weights.items()}, {"format": "pt"})
            )
        base: dict[str, Any] = {
            "name": blueprint.name,
            "architecture": asdict(blueprint.architecture),
            "sample": self.base.sample,
        }
        base |= {"revision": blueprint.revision, "weight_fingerprint": self.base.weight_fingerprint}
        write_json(folder / _RULE, {"format": FORMAT, "base": base, **asdict(self.spec)})


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter on disk, checked as far as it can be without the base model's weights."""

    folder: Path
    spec: AdapterSpec
    base: dict[str, Any]
    weights: dict[str, torch.Tensor]

    @classmethod
    def open(cls, path: str | Path, blueprint: Blueprint) -> Self:
        folder = _find_directory(path)
        stored = read_versioned(folder / _RULE, json.loads)
        try:
            weights = load_file(folder / _WEIGHTS)
        except (SafetensorError, OSError) as error:
            raise KvlabError(f"{folder / _WEIGHTS} is missing or damaged. Copy the run again.") from error
        base = stored.pop("base")
        adapter = cls(folder, AdapterSpec(**stored), base, weights)
        if base["architecture"] != asdict(blueprint.architecture):
            raise adapter._other_model()
        return adapter

    def attach(self, base: Network) -> Adapter:
        if not base.has_weights(self.base["sample"], self.base.get("weight_fingerprint")):
            raise self._other_model()
        with torch.random.fork_rng(devices=[]):
            adapter = Adapter(base, self.spec)
        shapes = [{name: tensor.shape for name, tensor in some.items()} for some in (adapter.weights, self.weights)]
        if shapes[0] != shapes[1]:
            raise KvlabError(f"The weights in {self.folder} don't match its {_RULE}. Copy the run again.")
        for name, weight in adapter.weights.items():
            weight.requires_grad_(False).copy_(self.weights[name])
        return adapter

    def _other_model(self) -> KvlabError:
        revision = f" at the revision {self.base['revision']}" if self.base.get("revision") else ""
        return KvlabError(
            f"The adapter in {self.folder} was trained on another model. Use {self.base['name']}{revision}."
        )


def get_base_revision(adapter_path: str | Path, model_name: str) -> str | None:
    """Return the commit of `model_name` that the adapter was trained on, or None if it records none."""
    base = read_versioned(_find_directory(adapter_path) / _RULE, json.loads)["base"]
    return base.get("revision") if base["name"] == model_name else None


def _find_directory(path: str | Path) -> Path:
    """`path` is an adapter's directory, or its run's."""
    directory = Path(path) if (Path(path) / _RULE).exists() else Path(path) / "adapter"
    if not (directory / _RULE).exists():
        raise KvlabError(f"{path} holds no kvlab adapter. Give the folder of a finished training run.")
    return directory
