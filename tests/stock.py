"""The reference: stock transformers with eager attention, one prompt at a time. It uses nothing of kvlab."""

import inspect
from functools import partial
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache


def close(ours, reference, tolerance=1e-4):
    torch.testing.assert_close(ours, reference, atol=tolerance, rtol=0)


def differs(one, other):
    assert (one - other).abs().max() > 1e-2


class Stock:
    def __init__(self, folder, **settings):
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **settings).eval()
        self.model.requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.layers, self.config = self.model.model.layers, self.model.config
        parameters = inspect.signature(inspect.unwrap(self.model.model.forward)).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def plain(self, ids):
        """No hook, mask or cache of ours."""
        return self.model(torch.tensor([ids])).logits[0]

    def run(self, ids, past=(), blocked=None, residual=None, shift=0):
        """`past` is [keys, values] of [KV heads, tokens, head dim] by layer; `blocked(layer, head, i, j)` masks;
        `residual(layer, position, state)` returns the state to use."""
        start = past[0][0].shape[1] if past else 0
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys[None].clone(), values[None].clone(), layer)
        attention, entering = [], []

        def set_mask(layer, module, args, kwargs):
            return args, kwargs | {"attention_mask": self._mask(layer, start, len(ids), blocked)}

        def set_residual(layer, module, args):
            states = args[0][0]
            if residual:
                states = torch.stack([residual(layer, at, state) for at, state in enumerate(states, start)])
            entering.append(states)
            return (states[None], *args[1:])

        hooks = []
        for index, layer in enumerate(self.layers):
            hooks.append(layer.register_forward_pre_hook(partial(set_residual, index)))
            hooks.append(layer.self_attn.register_forward_pre_hook(partial(set_mask, index), with_kwargs=True))
            hooks.append(layer.self_attn.register_forward_hook(lambda _, args, out: attention.append(out[1][0])))
        positions = torch.arange(start, start + len(ids))[None] + shift
        try:
            logits = self.model(torch.tensor([ids]), position_ids=positions, **{self.cache_keyword: cache}).logits[0]
        finally:
            for hook in hooks:
                hook.remove()
        return SimpleNamespace(
            logits=logits,
            past=[[layer.keys[0], layer.values[0]] for layer in cache.layers],
            attention=torch.stack(attention),  # [layers, heads, tokens, all tokens]
            residuals=torch.stack(entering),
        )

    def _mask(self, layer, start, count, blocked):
        types = getattr(self.config, "layer_types", None)
        window = getattr(self.config, "sliding_window", None) if not types or "sliding" in types[layer] else None
        i, j = torch.arange(start, start + count)[:, None], torch.arange(start + count)
        hidden = ((j > i) | (i - j >= (window or 10**9))).repeat(self.config.num_attention_heads, 1, 1)
        if blocked:
            hidden |= torch.tensor(
                [
                    [[b < a and bool(blocked(layer, head, a, b)) for b in j.tolist()] for a in i[:, 0].tolist()]
                    for head in range(len(hidden))
                ]
            )
        return torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)[None]


def truncated(past, length):
    return [[part[:, :length] for part in layer] for layer in past]
