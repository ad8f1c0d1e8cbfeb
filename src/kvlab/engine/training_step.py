"""The forward and backward pass of a training step, as one function of static shapes that never synchronizes.

A GPU replays it as a CUDA graph, and a CPU runs it eagerly. Its gradient then reaches the adapter through autograd, so
accumulation, DDP, clipping and callbacks see an ordinary backward pass.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from kvlab.engine.attention import attend
from kvlab.engine.attention_masks import build_tree_visibility, restrict_visibility, to_additive_mask
from kvlab.engine.cuda_graph import GraphCache
from kvlab.engine.scoring import compute_target_logprobs, get_rows_per_call
from kvlab.engine.training_features import TrainingBatch, TrainingFeatures

_MAX_GRAPH_TOKENS = 2048  # a larger step keeps a GPU busy without a graph


class TrainingStep:
    def __init__(self, features: TrainingFeatures) -> None:
        self.features, self.network = features, features.lm.reader
        self.graphs = GraphCache(self.network.device, self.network.dtype)
        self._runner = _FunctionRunner(self.network.model)
        self._weights = {name: weight for name, weight in self._runner.named_parameters() if "lora_" in name}
        # The master weights stay in fp32. Gradients would underflow in float16.
        is_gpu_bfloat16 = self.network.device.type == "cuda" and self.network.dtype == torch.bfloat16
        self._lora_dtype = torch.bfloat16 if is_gpu_bfloat16 else torch.float32

    def compute_loss(self, indices: Sequence[int]) -> Tensor:
        """Return the summed cross-entropy of the answer tokens of the examples at `indices`."""
        token_count = sum(len(self.features.examples[index].tree.ids) for index in indices)
        is_small = token_count <= _MAX_GRAPH_TOKENS
        graph_key = self.network.compute_graph_key() if self.graphs.is_enabled and is_small else None
        batch = self.features.build_batch(indices, pads_to_bucket=graph_key is not None)
        if graph_key is None:
            loss, gradient = self.compute_loss_and_gradient(batch)
        else:
            loss, gradient = self.graphs.run(self.compute_loss_and_gradient, batch, graph_key)
        return _PrecomputedGradient.apply(loss, gradient, *self._weights.values())

    def compute_loss_and_gradient(self, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and its fp32 gradient with respect to the concatenated adapter weights."""
        weights = list(self._weights.values())
        with torch.no_grad():
            flat_weights = torch.cat([weight.flatten().to(self.network.device) for weight in weights])
        flat_weights = flat_weights.to(self._lora_dtype).requires_grad_()

        def differentiate() -> tuple[Tensor, Tensor]:
            """Activation checkpointing runs layers again in the backward pass, so it needs the same weights."""
            loss = self.run_forward(batch)
            return loss.detach(), torch.autograd.grad(loss, flat_weights)[0].float()

        with torch.enable_grad():
            cast_weights = dict(zip(self._weights, _unflatten(flat_weights, weights), strict=True))
            return functional_call(self._runner, cast_weights, (differentiate,), tie_weights=False)

    def run_forward(self, batch: TrainingBatch) -> Tensor:
        network, features, grid = self.network, self.features, batch.grid
        allowed = build_tree_visibility(batch.column_positions >= 0, batch.preorder, batch.subtree_ends)
        key_positions = torch.cat([batch.column_positions, batch.query_positions], dim=1)
        column_count = batch.column_indices.shape[1]
        columns = features.columns.index_select(2, batch.column_indices.flatten())
        columns = columns.unflatten(2, batch.column_indices.shape).transpose(3, 4)

        @cache
        def get_mask(window: int | None) -> Tensor:
            visible = restrict_visibility(allowed, None, window, batch.query_positions, key_positions)[0]
            return to_additive_mask(visible, network.dtype)

        def attend_layer(
            stored: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            keys, values = grid.fill(key), grid.fill(value)
            if column_count:
                keys, values = torch.cat([stored[0], keys], dim=2), torch.cat([stored[1], values], dim=2)
            return grid.empty(attend(grid.fill(query), keys, values, get_mask(window), scale, column_count))

        hidden = features.hidden_states[batch.hidden_indices] if features.first_layer else network.embed(batch.ids)
        hidden, rotary = hidden[None], network.rotary(batch.positions)
        for layer, stored in enumerate(columns, features.first_layer):
            hidden = network.run_layer(layer, hidden, rotary(layer), partial(attend_layer, stored))

        rows_per_call, logprobs = get_rows_per_call(network), []
        chunks = hidden[0, batch.target_nodes].split(rows_per_call)
        for states, tokens in zip(chunks, batch.target_tokens.split(rows_per_call), strict=True):
            rows = torch.arange(len(tokens), device=network.device)
            logprobs.append(compute_target_logprobs(network.logits(states), rows, tokens, features.continuation_mask))
        return -(torch.cat(logprobs) * batch.target_weights).sum()


class _FunctionRunner(nn.Module):
    """Lets `functional_call` substitute the weights of `model` while any function runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _PrecomputedGradient(torch.autograd.Function):
    """Returns `loss`, with `flat_gradient` as its gradient with respect to `weights`."""

    @staticmethod
    def forward(context: Any, loss: Tensor, flat_gradient: Tensor, *weights: Tensor) -> Tensor:
        context.flat_gradient, context.weights = flat_gradient, weights
        return loss.clone()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_unflatten(context.flat_gradient * output_gradient, context.weights)


def _unflatten(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    chunks = flat.split([weight.numel() for weight in weights])
    return [chunk.view(weight.shape).to(weight.device) for chunk, weight in zip(chunks, weights, strict=True)]
