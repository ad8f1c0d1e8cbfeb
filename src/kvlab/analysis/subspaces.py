"""Projection onto the span of some vectors."""

import torch
from torch import Tensor

from kvlab.errors import KvlabError


def as_vectors(given: object, name: str) -> Tensor:
    """A private fp32 copy of a tensor or array."""
    vectors = torch.as_tensor(given).detach().float().clone()
    if not vectors.isfinite().all():
        raise KvlabError(f"The {name} holds NaN or infinity. Check how it was fitted.")
    return vectors


def orthonormal(vectors: Tensor) -> Tensor:
    """An orthonormal basis of [..., rank, size]. A dependent vector gives a row of zeros, not a stray direction."""
    _, singular, basis = torch.linalg.svd(vectors.detach().float().cpu(), full_matrices=False)
    if not singular.any():
        raise KvlabError("The subspace is empty: all of its vectors are zero. Give at least one direction.")
    return basis * (singular > 1e-5 * singular[..., :1])[..., None]


def project(vectors: Tensor, basis: Tensor) -> Tensor:
    return vectors.float() @ basis.T @ basis
