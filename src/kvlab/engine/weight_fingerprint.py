"""Tell a model from its fine-tunes, whatever dtype or quantization each is loaded in.

The fingerprint is the largest absolute value in some rows of every parameter. NF4 and int8 store that value exactly, as
their scale, so only a dtype's rounding can change it.
"""

from typing import Any, TypedDict

import torch
from torch import Tensor, nn

_ROW_COUNT = 16
_ROUNDING_TOLERANCE = 0.01  # above one unit in the last place of bfloat16
_NESTED_TOLERANCE = 0.1  # double quantization rounds the scales too


class WeightFingerprint(TypedDict):
    row_maxima: dict[str, list[float]]  # by parameter name
    is_exact: bool


def compute_weight_fingerprint(model: nn.Module) -> WeightFingerprint:
    row_maxima, is_exact = {}, True
    for name, weight in model.named_parameters():
        maxima = None if weight.is_meta else _sample_row_maxima(model.get_submodule(name.rpartition(".")[0]), weight)
        if maxima is not None:
            row_maxima[name] = maxima.float().tolist()
            is_exact &= not getattr(getattr(weight, "quant_state", None), "nested", False)
    return {"row_maxima": row_maxima, "is_exact": is_exact}


def find_changed_parameter(first: WeightFingerprint, second: WeightFingerprint) -> str | None:
    """Return the name of a parameter that differs by more than rounding, or None."""
    is_exact = first["is_exact"] == second["is_exact"]
    for name, maxima in first["row_maxima"].items():
        if len(second["row_maxima"].get(name, ())) != len(maxima):
            continue
        left, right = torch.tensor(maxima), torch.tensor(second["row_maxima"][name])
        if not torch.allclose(left, right, _ROUNDING_TOLERANCE if is_exact else _NESTED_TOLERANCE, 1e-6):
            return name
        is_rounding = left == right
        for dtype in (torch.bfloat16, torch.float16):
            is_rounding |= (left.to(dtype).float() == right) | (left == right.to(dtype).float())
        # Rounding twice, through both half-precision types, changes about one value in sixteen.
        if is_exact and len(maxima) == _ROW_COUNT and is_rounding.sum() < _ROW_COUNT / 2:
            return name
    return None


def _sample_row_maxima(module: Any, weight: Any) -> Tensor | None:
    """Return None for a 4-bit weight whose blocks straddle its rows."""
    if (state := getattr(weight, "quant_state", None)) is not None:
        if state.shape[-1] % state.blocksize:
            return None
        scales = state.absmax
        if state.nested:
            from bitsandbytes.functional import dequantize_blockwise  # slow to import

            scales = dequantize_blockwise(scales, state.state2) + state.offset
        rows = scales.view(state.shape[0], -1)
    elif weight.dtype == torch.int8:  # the first forward pass moves the scales to the module's state
        rows = (module.state.SCB if weight.SCB is None else weight.SCB)[:, None]
    else:
        rows = weight.detach().flatten(0, -2) if weight.ndim > 1 else weight.detach()[:, None]
    return rows[:: max(1, len(rows) // _ROW_COUNT)][:_ROW_COUNT].abs().amax(1)
