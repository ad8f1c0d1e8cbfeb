"""Many variants of one batch of caches, each read with one question. Writing is part of the time."""

import time
from functools import partial
from typing import NamedTuple

import plain
import torch
from rig import Shelves
from timing import ours_on, race

import kvlab
from kvlab.engine.hardware import free_memory

QUESTION = "Box A now contains the"
CANDIDATES = (" key", " hat")
_STACKED_TOKENS, _STACKED_COLUMNS = 320, 20_000  # enough to fill a matmul; few enough to copy


class Variant(NamedTuple):
    kind: str  # transplant, steer or cut
    layers: range
    tokens: slice = slice(None)  # of the operation
    strength: float = 0.0


def variants_of(name, layers, token_count):
    each = [range(layer, layer + 1) for layer in range(layers)]
    return {
        "layers": [Variant("transplant", one) for one in each],
        "map": [Variant("transplant", one, slice(token, token + 1)) for token in range(5, 9) for one in each[1::2]],
        "full_map": [
            Variant("transplant", one, slice(token, token + 1)) for one in each for token in range(token_count)
        ],
        "steering": [
            Variant("steer", range(layers * 2 // 3, layers * 4 // 5), strength=step / 4) for step in range(1, 31)
        ],
        "knockout": [Variant("cut", one) for one in each],
    }[name]


class Sweep:
    def __init__(self, rig, name, count, length):
        self.rig, self.task = rig, Shelves(4 * count, 6 * length + length // 2)
        self.spans = [[getattr(each, side) for each in self.task.examples("test")] for side in ("spans", "donor")]
        (self.mine, positions), (self.donors, _) = (rig.ids(self.task, some) for some in self.spans)
        # The full map edits every token but the sink. Its logits would not fit in memory, so it returns logit diffs.
        self.is_full_map = name == "full_map"
        self.op = list(range(1, self.mine.shape[1])) if self.is_full_map else positions["op"]
        self.variants = variants_of(name, rig.lm.num_layers, len(self.op))
        self.question, self.candidates = rig.tokens([QUESTION] * len(self.mine)), rig.tokens(CANDIDATES)[:, 0]
        self.model = rig.model  # loaded before the timing
        self.needs_donor = self.variants[0].kind != "cut"

    def kvlab(self):
        lm, (prompts, donors) = self.rig.lm, ([self.task.prompt(each) for each in some] for some in self.spans)
        mine, donor = lm.write(prompts), lm.write(donors) if self.needs_donor else None
        direction = (donor.mean("op") - mine.mean("op")).mean(0) if self.variants[0].kind == "steer" else None

        def edited(kind, layers, tokens, strength):
            if self.is_full_map:
                return mine.transplant(donor, kvlab.At([self.op[tokens]] * len(mine)), layers=layers)
            if kind == "transplant":
                return mine.transplant(donor, f"op[{tokens.start or ''}:{tokens.stop or ''}]", layers=layers)
            if kind == "steer":
                return mine.add("op", direction, strength=strength, layers=layers)
            return mine.under(kvlab.cut("op", layers=layers))

        caches = (edited(*variant) for variant in self.variants)
        if self.is_full_map:
            scores = lm.score_many(caches, [[kvlab.Query(QUESTION, CANDIDATES)]] * len(mine))
            return torch.stack([score.logprobs for score in scores]).diff()
        return torch.stack([reading.logits for reading in lm.read_many(caches, QUESTION)])

    def changed(self, variant, own, donor):
        """One layer's keys and values [prompts, KV heads, operation's tokens, head dim] under a variant."""
        keys, values = (part.clone() for part in own)
        if variant.kind == "steer":
            return keys, values + variant.strength * (donor[1] - values).mean((0, 2), keepdim=True)
        for target, source in zip((keys, values), donor, strict=True):
            target[:, :, variant.tokens] = source[:, :, variant.tokens]
        return keys, values

    @torch.inference_mode()
    def plain(self, stack, variant_count=None):
        """Both sides are written once, in one batch. A pass reads only the question, for `stack` variants at a time."""
        model, count, op = self.model, len(self.mine), slice(self.op[0], self.op[-1] + 1)
        written = plain.write(model.model, torch.cat([self.mine, self.donors]) if self.needs_donor else self.mine)
        logits = []
        for first in range(0, variant_count or len(self.variants), stack):
            some, hooks = self.variants[first : first + stack], []
            cache = [
                [part[:count] if stack == 1 else part[:count].repeat(len(some), 1, 1, 1) for part in layer]
                for layer in written
            ]
            for index, variant in enumerate(some):
                rows = slice(index * count, (index + 1) * count)
                for layer in variant.layers:
                    if variant.kind == "cut":
                        hooks.append(plain.masking(model.model.layers[layer], self.cutting(len(some) * count, rows)))
                        continue
                    cache[layer] = [part.clone() for part in cache[layer]] if stack == 1 else cache[layer]
                    own, donor = (
                        [part[side, :, op] for part in written[layer]] for side in (slice(count), slice(count, None))
                    )
                    cache[layer][0][rows, :, op], cache[layer][1][rows, :, op] = self.changed(variant, own, donor)
            hidden = model.model(self.question.repeat(len(some), 1), **plain.past(model.model, cache)).last_hidden_state
            if self.is_full_map:
                logits += (hidden[:, -1].float() @ model.lm_head.weight[self.candidates].float().T).diff().split(count)
            else:
                logits += model.lm_head(hidden[:, -1]).split(count)
            for hook in hooks:
                hook.remove()
        return torch.stack(logits)

    def find_best_stack_size(self):
        """Time the script on a GPU at each power of two that fits in memory, and return the fastest per variant."""
        lm, seconds_per_variant = self.rig.lm, {}
        cache_bytes = self.mine.numel() * lm.num_layers * lm.base.layer_column_bytes
        max_stack = min(len(self.variants), int(free_memory(lm.device) / (3 * cache_bytes)))
        for stack in {min(2**exponent, max_stack) for exponent in range(2, 9)}:
            variant_count = min(len(self.variants), 4 * stack)
            self.plain(stack, stack)
            torch.cuda.synchronize()
            start = time.perf_counter()
            self.plain(stack, variant_count)
            torch.cuda.synchronize()
            seconds_per_variant[stack] = (time.perf_counter() - start) / variant_count
        return min(seconds_per_variant, key=seconds_per_variant.get)

    def cutting(self, count, rows=slice(None), queries=None):
        """An additive causal mask for the last `queries` tokens, in which the question can't see the operation."""
        asked, like = self.question.shape[1], self.rig.lm
        whole = self.mine.shape[1] + asked
        mask = torch.full((whole, whole), -torch.inf, dtype=like.dtype, device=like.device).triu(1)[
            -(queries or asked) :
        ]
        mask = mask.repeat(count, 1, 1, 1)
        mask[rows, :, -asked:, self.op] = -torch.inf
        return mask


def run(name, rig, count, length, rounds, peers=None):
    sweep = Sweep(rig, name, count, length)
    print(f"  {len(sweep.variants)} variants of {len(sweep.mine)} prompts of {sweep.mine.shape[1]} tokens")
    if rig.lm.device.type == "cuda":
        stack, contenders = sweep.find_best_stack_size(), {}
    else:
        stack = min(_STACKED_TOKENS // sweep.question.numel(), _STACKED_COLUMNS // sweep.mine.numel())
        contenders = {"transformers, reused cache": partial(sweep.plain, 1)}
    if stack > 1 or not contenders:
        contenders[f"transformers, {stack} variants a pass"] = partial(sweep.plain, stack)
    hooked = peers.contenders(sweep) if peers else {}
    outputs = race((hooked if peers else contenders) | ours_on(rig.lm, sweep.kvlab), rounds)
    rig.assert_close({name: output for name, output in outputs.items() if name not in hooked})
    if peers:
        peers.check(sweep, outputs["kvlab"])
