"""The sweeps in nnsight, TransformerLens and pyvene, as they are meant to be used: one full pass for each variant.

They edit the output of k_proj and v_proj, so the operation's own tokens also see the edit, and carry it upward. kvlab
edits the cache alone. `check` pins every other layer's entries, which makes the two the same, and is not timed.
All run the head on the last token only.
"""

from functools import cache, partial

import nnsight
import pyvene
import torch
from timing import KVLAB
from transformer_lens.model_bridge import TransformerBridge


class Nnsight:
    def __init__(self, rig):
        self.model = nnsight.NNsight(rig.stock())

    def record(self, ids):
        found = {}
        with self.model.trace(ids, use_cache=False, logits_to_keep=1):
            for index, layer in enumerate(self.model.model.layers):
                found[index] = [layer.self_attn.k_proj.output, layer.self_attn.v_proj.output]
        return found

    def patched(self, ids, op, entries, masks):
        kept = []
        with self.model.trace(ids, use_cache=False, logits_to_keep=1):
            for index in sorted({*entries, *masks}):
                attention = self.model.model.layers[index].self_attn
                if index in masks:
                    args, kwargs = attention.inputs
                    attention.inputs = args, kwargs | {"attention_mask": masks[index]}
                else:
                    attention.k_proj.output[:, op] = entries[index][0]
                    attention.v_proj.output[:, op] = entries[index][1]
            kept.append(self.model.lm_head.output[:, -1])
        return kept[0]


class Lens:
    def __init__(self, rig):
        self.bridge = TransformerBridge.boot_transformers(rig.name, device=rig.lm.device, dtype=rig.lm.dtype)

    def record(self, ids):
        names = [[f"blocks.{layer}.attn.hook_{part}" for part in "kv"] for layer in range(self.bridge.cfg.n_layers)]
        _, found = self.bridge.run_with_cache(
            ids, names_filter=[name for pair in names for name in pair], logits_to_keep=1
        )
        return {layer: [found[name].flatten(2) for name in pair] for layer, pair in enumerate(names)}

    def patched(self, ids, op, entries, masks):
        def put(states, hook, given):
            states[:, op] = given.view(states[:, op].shape)
            return states

        hooks = [
            (f"blocks.{layer}.attn.hook_attn_scores", lambda scores, hook, mask=mask: scores + mask)
            for layer, mask in masks.items()
        ]
        for layer, pair in entries.items():
            hooks += [
                (f"blocks.{layer}.attn.hook_{part}", partial(put, given=given))
                for part, given in zip("kv", pair, strict=True)
            ]
        return self.bridge.run_with_hooks(ids, fwd_hooks=hooks, logits_to_keep=1, use_cache=False)[:, -1]


class Pyvene:
    """It has no site for attention's mask or scores in Llama, so it takes no part in the knockout."""

    def __init__(self, rig):
        self.model = rig.stock()
        self.model.lm_head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:].contiguous(),))

    def wrapped(self, layers, kind):
        sites = [
            {"layer": layer, "component": f"{part}_output", "intervention": kind(keep_last_dim=True)}
            for layer in layers
            for part in ("key", "value")
        ]
        return pyvene.IntervenableModel(pyvene.IntervenableConfig(sites), self.model)

    def record(self, ids):
        layers = range(self.model.config.num_hidden_layers)
        collect = self.wrapped(layers, pyvene.CollectIntervention)
        (_, found), _ = collect({"input_ids": ids}, unit_locations={"base": list(range(ids.shape[1]))})
        found = torch.stack(found).view(len(layers), 2, *ids.shape, -1)
        return dict(enumerate(found))

    def patched(self, ids, op, entries, masks):
        given = [part for pair in entries.values() for part in pair]
        model = self.wrapped(entries, pyvene.VanillaIntervention)
        _, output = model({"input_ids": ids}, source_representations=given, unit_locations={"base": op})
        return output.logits[:, -1]


LIBRARIES = {"nnsight": Nnsight, "TransformerLens": Lens, "pyvene": Pyvene}
_loaded = cache(lambda name, rig: LIBRARIES[name](rig))


@torch.no_grad()
def swept(library, sweep, variants, pins=False):
    count, heads, op = len(sweep.mine), sweep.rig.lm.num_kv_heads, sweep.op
    ids, logits = torch.cat([sweep.mine, sweep.question], dim=1), []
    found = library.record(torch.cat([sweep.mine, sweep.donors])) if sweep.needs_donor else {}
    for variant in variants:
        entries = {layer: [part[:count, op] for part in pair] for layer, pair in found.items() if pins}
        for layer in variant.layers if found else ():
            own, donor = (
                [part[side][:, op].unflatten(2, (heads, -1)).transpose(1, 2) for part in found[layer]]
                for side in (slice(count), slice(count, None))
            )
            entries[layer] = [part.transpose(1, 2).flatten(2) for part in sweep.changed(variant, own, donor)]
        masks = {} if found else dict.fromkeys(variant.layers, sweep.cutting(1, queries=ids.shape[1]))
        logits.append(library.patched(ids, op, entries, masks))
    return torch.stack(logits)


def contenders(sweep):
    names = [name for name in LIBRARIES if sweep.needs_donor or name != "pyvene"]
    return {name: partial(swept, _loaded(name, sweep.rig), sweep, sweep.variants) for name in names}


def check(sweep, ours):
    some = slice(len(ours) * 2 // 3, None, len(ours) // 5)
    theirs = {
        name: swept(_loaded(name, sweep.rig), sweep, sweep.variants[some], pins=True) for name in contenders(sweep)
    }
    sweep.rig.assert_close(theirs | {KVLAB: ours[some]})
