"""Decode a batch token by token, through a CUDA graph where possible."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from kvlab.engine.conditions import Bound
from kvlab.engine.entries import Entries
from kvlab.engine.layout import Layout
from kvlab.engine.network import Network
from kvlab.engine.observers import Recorder
from kvlab.engine.scoring import require_finite
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.engine.writing import build_write_inputs, run_write_pass, write_tokens
from kvlab.errors import KvlabError, require_count

_MIN_GRAPH_STEPS = 4  # fewer do not repay a capture
_MAX_GRAPH_PROMPTS = 256  # more keep a GPU busy anyway, and then it pays to drop the finished ones

type Write = Callable[[Sequence[Sequence[int]], Sequence[int]], Tensor]  # ids, starts -> the last hidden states


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. The model's own generation settings are not applied."""

    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    seed: int | Sequence[int]  # for the batch, or one for each prompt

    def __post_init__(self) -> None:
        require_count("max_new_tokens", self.max_new_tokens)
        if self.top_k is not None:
            require_count("top_k", self.top_k)
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise KvlabError("Give a temperature of 0 or more, and a top_p above 0 and up to 1.")
        if self.temperature == 0 and (self.top_p < 1 or self.top_k is not None):
            raise KvlabError("top_p and top_k act only when sampling. Give a temperature above 0.")

    def draws(self, prompts: int) -> Tensor:
        """[prompts, tokens] in (0, 1]. Each prompt has its own, so that no other one changes what it samples."""
        if isinstance(self.seed, Sequence) and len(self.seed) != prompts:
            raise KvlabError(f"Give one seed, or one for each of the {prompts} prompts, not {len(self.seed)}.")
        seeds = self.seed if isinstance(self.seed, Sequence) else [f"{self.seed} {row}" for row in range(prompts)]
        return torch.tensor([[1 - each.random() for _ in range(self.max_new_tokens)] for each in map(Random, seeds)])

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1)
        scores = logits / self.temperature
        if self.top_k is not None:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        cumulative = scores.softmax(-1).cumsum(-1)
        return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]


@torch.no_grad()
def decode(
    network: Network,
    entries: Sequence[Entries],
    ids: Sequence[Sequence[int]],
    starts: Sequence[int],
    conditions: Sequence[Bound],
    sampling: Sampling,
    stop_ids: set[int],
    store_last: bool,
    recorder: Recorder | None = None,
) -> list[list[int]]:
    """Write `ids`, then generate. A prompt leaves the batch at its stop token, which is not kept."""
    draws = to_device(sampling.draws(len(ids)), network.device)
    generated: list[list[int]] = [[] for _ in ids]
    going = list(range(len(ids)))
    write: Write = partial(write_tokens, network, entries, conditions=conditions, recorder=recorder, finish=True)
    for step in range(sampling.max_new_tokens):
        hidden = write(ids, starts)
        active_rows = to_device(going, network.device)
        logits = network.logits(hidden[active_rows])
        tokens = sampling.choose(logits, draws[active_rows, step])
        starts = [start + len(written) for start, written in zip(starts, ids, strict=True)]
        if step == 0 and (graph_key := _compute_graph_key(network, entries, sampling)) is not None:
            write = _GraphDecoder(network, entries, starts, conditions, recorder, graph_key).write
        require_finite(logits.amax(), network.dtype)
        chosen = dict(zip(going, tokens.tolist(), strict=True))
        going = [row for row in going if chosen[row] not in stop_ids]
        for row in going:
            generated[row].append(chosen[row])
        ids = [[] if chosen.get(row) in (None, *stop_ids) else [chosen[row]] for row in range(len(ids))]
        if not going:
            break
    if store_last and going:
        write(ids, starts)
    return generated


def _compute_graph_key(network: Network, entries: Sequence[Entries], sampling: Sampling) -> tuple | None:
    """Return the key of the decoding graphs that write into `entries`, or None to decode eagerly.

    A graph holds addresses and no reference, so it also serves a later buffer that is allocated at the same address.
    """
    is_worthwhile = sampling.max_new_tokens > _MIN_GRAPH_STEPS and len(entries[0].keys) <= _MAX_GRAPH_PROMPTS
    model_key = network.compute_graph_key() if is_worthwhile and network.graphs.is_enabled else None
    if model_key is None:
        return None
    addresses = [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in entries]
    return model_key, entries[0].keys.shape, *addresses


class _GraphDecoder:
    """A write pass of one token for each prompt, whose shapes are the same at every step."""

    def __init__(
        self,
        network: Network,
        entries: Sequence[Entries],
        starts: Sequence[int],
        conditions: Sequence[Bound],
        recorder: Recorder | None,
        graph_key: tuple,
    ) -> None:
        """`starts` lie after the prompts, where every condition's table is constant."""
        self.network, self.recorder, self.graph_key = network, recorder, graph_key
        self.rows, capacity = np.arange(len(starts)), entries[0].keys.shape[2]
        layout = Layout.of([0] * len(starts), starts, self.rows[:, None].tolist())
        inputs = build_write_inputs(network, layout, 0, capacity, conditions, recorder)
        self.inputs = inputs._replace(past_length=capacity, is_aligned=False)
        self.run_pass = partial(run_write_pass, network, entries, network.architecture.num_layers, True)

    def write(self, ids: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        """A finished prompt has no token. It writes one past its end all the same, where nothing reads."""
        tokens = [prompt_ids[0] if prompt_ids else 0 for prompt_ids in ids]
        id_tensor, positions = indices_to_device(tokens, starts, device=self.network.device)
        inputs = self.inputs._replace(
            ids=id_tensor, positions=positions, store_positions=positions, query_positions=positions[:, None]
        )
        outputs = self.network.graphs.run(self.run_pass, inputs, self.graph_key)
        if self.recorder:
            self.recorder.record(self.rows, np.array(starts), outputs.mass, None)
        return outputs.hidden
