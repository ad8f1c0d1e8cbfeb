"""Apply live edits to the tokens of a pass, with fixed shapes and no synchronization."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlab.analysis.subspaces import project
from kvlab.engine.conditions import LiveEdit, look_up_tokens
from kvlab.engine.network import Network
from kvlab.engine.transfer import indices_to_device


class LiveEditTensors(NamedTuple):
    """One or more `LiveEdit`s of the same kind, resolved to indices into a flat list of tokens."""

    site: str
    replaces: bool
    basis: Tensor | None
    vectors: Tensor
    vector_indices: Tensor
    token_indices: Tensor


def resolve_live_edits(
    edits_by_branch: Sequence[Sequence[LiveEdit]], rows: np.ndarray, positions: np.ndarray, device: torch.device
) -> list[LiveEditTensors]:
    """Merge the edits of branches whose tokens, at `rows` and `positions`, are concatenated in branch order."""
    groups: dict[tuple[int, str, bool, int], list[tuple[int, LiveEdit]]] = {}
    for branch_index, edits in enumerate(edits_by_branch):
        for order, edit in enumerate(edits):
            groups.setdefault((order, edit.site, edit.replaces, id(edit.basis)), []).append((branch_index, edit))
    resolved = []
    for key in sorted(groups, key=lambda key: key[0]):
        vector_indices, token_indices, vector_count = [], [], 0
        for branch_index, edit in groups[key]:
            indices = look_up_tokens(edit.vector_indices, rows, positions)
            edited_tokens = np.flatnonzero(indices >= 0)
            vector_indices.append(vector_count + indices[edited_tokens])
            token_indices.append(branch_index * len(rows) + edited_tokens)
            vector_count += len(edit.vectors)
        vectors = torch.cat([edit.vectors for _, edit in groups[key]])
        vector_tensor, token_tensor = indices_to_device(
            np.concatenate(vector_indices), np.concatenate(token_indices), device=device
        )
        resolved.append(LiveEditTensors(edit.site, edit.replaces, edit.basis, vectors, vector_tensor, token_tensor))
    return resolved


def apply_live_edits(
    network: Network, edits: Iterable[LiveEditTensors], site: str, layer: int, states: Tensor, positions: Tensor
) -> Tensor:
    """Return `states` [branches, tokens, ...] after the edits of `site`. `positions` is [tokens]."""
    for edit in edits:
        if edit.site != site:
            continue
        flat_states = states.flatten(0, 1)
        old = flat_states.index_select(0, edit.token_indices)
        vectors = (edit.vectors if site == "residual" else edit.vectors[:, layer]).index_select(0, edit.vector_indices)
        if site == "k":
            vectors = network.rotate(vectors, positions[edit.token_indices % len(positions)], layer)
        if not edit.replaces:
            new = old + vectors
        elif edit.basis is None:
            new = vectors
        else:
            new = old + project(vectors - old, edit.basis)
        states = flat_states.index_copy(0, edit.token_indices, new.to(states.dtype)).view(states.shape)
    return states
