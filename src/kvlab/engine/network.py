"""A Hugging Face model, called one of its own layers at a time."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvlab.engine.architecture import Architecture
from kvlab.engine.cuda_graph import GraphCache, compute_module_key
from kvlab.engine.weight_fingerprint import WeightFingerprint, compute_weight_fingerprint, find_changed_parameter

type Attend = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.architecture = Architecture.of(model.config)
        self.decoder = model.model
        embedding = self.decoder.embed_tokens.weight
        self.device: torch.device = embedding.device
        self.dtype: torch.dtype = embedding.dtype
        # Enough tokens in one call of a layer to fill the matmuls, and few enough to bound its activations.
        self.tokens_per_call = 1536 if embedding.is_cpu else 16384
        shape = self.architecture
        self.layer_column_bytes = 2 * shape.num_kv_heads * shape.head_dim * self.dtype.itemsize  # keys and values
        self.is_spread = any(weight.device != self.device for weight in self.decoder.parameters())
        self.recomputes = False  # a layer's activations are made again in the backward pass, and not kept
        self.graphs = GraphCache(self.device, self.dtype)

    @property
    def sample(self) -> list[float]:
        """Some weights that are never quantized, to tell base models apart wherever they are stored."""
        embedding = self.decoder.embed_tokens.weight
        return embedding[:: max(1, len(embedding) // 16), :4].flatten().tolist()

    @cached_property
    def weight_fingerprint(self) -> WeightFingerprint:
        return compute_weight_fingerprint(self.model)

    def has_weights(self, sample: list[float], fingerprint: WeightFingerprint | None) -> bool:
        """Return whether this is the model that was stored, in any dtype. Early files hold only its `sample`."""
        if fingerprint is not None and find_changed_parameter(fingerprint, self.weight_fingerprint):
            return False
        return torch.allclose(torch.tensor(self.sample), torch.tensor(sample), rtol=0.01, atol=1e-6)

    def compute_graph_key(self) -> int | None:
        """Return a key for CUDA graphs of the model in its current state, or None if a graph cannot run it.

        Expert routing, dynamic RoPE and int8 matmuls branch on tensor values.
        """
        is_int8 = getattr(self.model, "is_loaded_in_8bit", False)
        is_dynamic = self.architecture.has_experts or "dynamic" in str(self.model.config.rope_parameters)
        return None if is_int8 or is_dynamic or self.is_spread else compute_module_key(self.model)

    def embed(self, ids: Tensor) -> Tensor:
        return self.decoder.embed_tokens(ids)

    def rotary(self, positions: Tensor, dtype: torch.dtype | None = None) -> Callable[[int], tuple[Tensor, Tensor]]:
        """The model's own (cos, sin) at `positions`, by layer: OLMo-3 has a pair for each layer type."""
        like = torch.empty(0, dtype=dtype or self.dtype, device=self.device)
        if self.architecture.family != "olmo3":
            pair = self.decoder.rotary_emb(like, positions[None])
            return lambda layer: pair
        types = self.model.config.layer_types
        pairs = {kind: self.decoder.rotary_emb(like, positions[None], kind) for kind in set(types)}
        return lambda layer: pairs[types[layer]]

    def run_layer(self, layer: int, hidden: Tensor, rotary: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        """Wherever a device map puts the layer, the cache and attention stay beside the embedding."""

        def at_home(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            return attend(query.to(self.device), key.to(self.device), value.to(self.device), scale, window).to(
                query.device
            )

        engine = at_home if self.is_spread else attend
        run = partial(self.decoder.layers[layer], position_embeddings=rotary, attention_mask=None, kvlab=engine)
        if self.recomputes and torch.is_grad_enabled():  # layers draw no random numbers
            return checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False).to(self.device)
        return run(hidden).to(self.device)

    def rotate(self, keys: Tensor, positions: Tensor, layer: int, undo: bool = False) -> Tensor:
        """Apply or undo RoPE on keys [tokens, KV heads, head dim], in fp32."""
        cos, sin = (table[0, :, None].to(keys.device) for table in self.rotary(positions, torch.float32)(layer))
        first, second = keys.float().chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
        if undo:  # YaRN scales cos and sin, so their squares need not sum to one
            return (keys * cos - turned * sin) / (cos**2 + sin**2)
        return keys * cos + turned * sin

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(self.decoder.norm(hidden)).to(self.device, torch.float32)

    def logits_exact_at(self, hidden: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """Logits with the given (row, token) pairs redone in fp32, since close ones tie in bf16."""
        logits = self.logits(hidden)
        if self.dtype == torch.float32 or logits.requires_grad:
            return logits
        head = self.model.lm_head.weight
        wanted = head[tokens.to(head.device)].to(self.device, torch.float32)
        exact = (self.decoder.norm(hidden).to(self.device, torch.float32)[rows] * wanted).sum(-1)
        return logits.index_put_((rows, tokens), exact)
