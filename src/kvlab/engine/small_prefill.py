"""Write a small batch of new prompts through a CUDA graph, since its kernels take less time than launching them."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kvlab.engine.entries import Entries, allocate_stacked, split_layers
from kvlab.engine.layout import Grid, pad_rows, round_up_to_bucket
from kvlab.engine.network import Network
from kvlab.engine.transfer import to_device
from kvlab.engine.writing import WriteInputs, run_write_pass

_MAX_TOKENS = 640  # with padding. More keep a GPU busy without a graph.
_MIN_WIDTH_STEP = 16
_UNCAPTURED_CALLS = 2  # a shape that occurs less often does not repay a capture


@torch.no_grad()
def write_small_batch(network: Network, ids: Sequence[Sequence[int]]) -> tuple[Entries, ...] | None:
    """Return the entries of the prompts `ids`, or None if the batch is too large or a graph cannot run the model."""
    length = max(map(len, ids))
    width = round_up_to_bucket(length, _MIN_WIDTH_STEP)
    model_key = network.compute_graph_key() if network.graphs.is_enabled and len(ids) * width <= _MAX_TOKENS else None
    if model_key is None:
        return None
    padded_ids = to_device(pad_rows(ids, 0, width), network.device)  # no token attends to the padding after it
    stacked = network.graphs.run(partial(_run_prefill, network), padded_ids, model_key, _UNCAPTURED_CALLS)
    return split_layers(stacked[..., :length, :].contiguous())


def _run_prefill(network: Network, ids: Tensor) -> Tensor:
    prompt_count, width = ids.shape
    indices = torch.arange(ids.numel(), device=ids.device)
    positions = indices % width
    inputs = WriteInputs(
        ids=ids.flatten(),
        positions=positions,
        store_rows=indices // width,
        store_positions=positions,
        store_tokens=None,
        grid=Grid((prompt_count, width), None, None),
        query_positions=positions.view(prompt_count, width),
        first_row=0,
        column_count=width,
        past_length=0,
        is_aligned=True,
    )
    stacked = allocate_stacked(network, prompt_count, width)
    run_write_pass(network, split_layers(stacked), network.architecture.num_layers, False, inputs)
    return stacked
