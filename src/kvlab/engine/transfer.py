"""Host-to-device copies that do not synchronize, so that the host can queue kernels ahead of a GPU."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """Copy host `values` to `device`. On a CPU the result may share memory with `values`."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def indices_to_device(*arrays: ArrayLike, device: torch.device) -> list[Tensor]:
    """Copy several integer arrays in one transfer, as int64 tensors of the same shapes."""
    indices = [np.asarray(array, dtype=np.int64) for array in arrays]
    packed = to_device(np.concatenate([array.ravel() for array in indices]), device)
    chunks = packed.split_with_sizes([array.size for array in indices])
    return [chunk if array.ndim == 1 else chunk.view(array.shape) for chunk, array in zip(chunks, indices, strict=True)]
