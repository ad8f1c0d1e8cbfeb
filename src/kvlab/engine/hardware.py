"""The device and dtype that suit this machine, its free memory, and its fastest kernels."""

from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from kvlab.errors import KvlabError, require_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str | torch.device) -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in found.items() if present)
    name = "cuda" if name == "gpu" else name  # Lightning's word
    kind = str(name).partition(":")[0]
    require_choice("device", kind, ["auto", *found])
    if not found[kind]:
        raise KvlabError(f"This machine has no {kind} device. Use device=auto or device=cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if str(name) == "cuda" else torch.device(name)


def format_dtype(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware computes in it natively, and float32 elsewhere."""
    name = format_dtype(name)
    require_choice("dtype", name, ["auto", *DTYPES])
    if name != "auto":
        return DTYPES[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))


class OneDnnLinear(nn.Linear):
    """PyTorch's default fp32 matmul runs at half of oneDNN's rate on AMD processors, and above it on Intel's."""

    def forward(self, input: Tensor) -> Tensor:
        is_frozen = not (torch.is_grad_enabled() and any(each.requires_grad for each in self.parameters()))
        if not (is_frozen and input.is_cpu and torch.backends.mkldnn.enabled):
            return super().forward(input)
        needs_gradient = torch.is_grad_enabled() and input.requires_grad
        return (_Frozen.apply if needs_gradient else _onednn)(input, self.weight, self.bias)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _onednn(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _onednn(gradient, context.weight.T, None), None, None


def _onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def prefers_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and cpu["architecture"] == "x86_64" and "Intel" not in cpu["cpu_name"]


class FusedNorm(nn.Module):
    """One CUDA kernel, where transformers' RMS norms launch eight."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


def use_fastest_kernels(model: nn.Module) -> None:
    onednn = prefers_onednn()
    for module in model.modules():
        if onednn and type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = OneDnnLinear
        elif type(module).__name__.endswith("RMSNorm") and module.get_parameter("weight").is_cuda:
            module.__class__ = FusedNorm
