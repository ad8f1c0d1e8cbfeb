"""Edits of the residual stream as it enters a layer. They act while tokens run, so they always propagate."""

import numpy as np
import torch
from torch import Tensor

from kvlab.analysis.subspaces import as_vectors, orthonormal
from kvlab.engine.architecture import Indices
from kvlab.engine.conditions import Condition, LiveEdit, Scope
from kvlab.engine.transfer import to_device
from kvlab.errors import KvlabError
from kvlab.prompts.tokens import Span


class ResidualEdit(Condition):
    def __init__(
        self,
        span: Span | None,
        vectors: Tensor,
        layers: Indices,
        replaces: bool = False,
        subspace: Tensor | None = None,
    ) -> None:
        self.span, self.layers, self.replaces, self.subspace = span, layers, replaces, subspace
        self.shape = tuple(vectors.shape)
        self.vectors = torch.atleast_2d(vectors).flatten(0, -2)

    def bind(self, scope: Scope) -> tuple[LiveEdit]:
        network = scope.network
        hidden_size = network.architecture.hidden_size
        vector_indices = self._index_vectors(scope.running_members(self.span, "to edit its residual"), hidden_size)
        basis = None
        if self.subspace is not None:
            if self.subspace.shape[-1] != hidden_size:
                raise KvlabError(f"A residual subspace is [rank, {hidden_size}], not {list(self.subspace.shape)}.")
            basis = to_device(orthonormal(torch.atleast_2d(self.subspace)), network.device)
        layers, vectors = network.architecture.layers(self.layers), to_device(self.vectors, network.device)
        return (LiveEdit("residual", layers, vectors, vector_indices, self.replaces, basis),)

    def _index_vectors(self, members: np.ndarray, hidden_size: int) -> np.ndarray:
        """Return the table of each token's index into `self.vectors`, with -1 outside `members`."""
        prompt_count, token_counts = len(members), np.unique(members.sum(1)).tolist()
        indices_by_shape: dict[tuple[int, ...], np.ndarray | int] = {
            (hidden_size,): 0,
            (prompt_count, hidden_size): np.arange(prompt_count)[:, None],
        }
        if self.span is not None and len(token_counts) == 1:
            indices_by_shape[prompt_count, token_counts[0], hidden_size] = members.cumsum().reshape(members.shape) - 1
        if self.shape not in indices_by_shape:
            raise KvlabError(
                "A residual edit takes [hidden], [prompts, hidden] or, for spans of one length, "
                f"[prompts, tokens, hidden]: here {[list(shape) for shape in indices_by_shape]}, "
                f"not {list(self.shape)}."
            )
        return np.where(members, indices_by_shape[self.shape], -1)


def add_residual(span: Span | None, direction: Tensor, *, layers: Indices, strength: float = 1.0) -> ResidualEdit:
    """Add `strength * direction` at the span's tokens. With `span=None`, at every token that the call runs."""
    return ResidualEdit(span, float(strength) * as_vectors(direction, "direction"), layers)


def set_residual(span: Span | None, value: Tensor, *, layers: Indices, subspace: Tensor | None = None) -> ResidualEdit:
    """Replace the residual at the span's tokens, or only its part inside `subspace` [rank, hidden]."""
    basis = None if subspace is None else as_vectors(subspace, "subspace")
    return ResidualEdit(span, as_vectors(value, "value"), layers, replaces=True, subspace=basis)
