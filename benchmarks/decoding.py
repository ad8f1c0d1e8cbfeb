"""Conversations decoded with a live residual edit and GAR, against a script and the GPU's memory-bandwidth floor."""

import time
from random import Random
from statistics import median

import plain
import torch
from rig import WORDS

import kvlab

_REPLY_TOKENS = 64
_EXTRA_TURNS = 4
_PREFILL_TOKENS = 16384  # the script writes this many at a time
_USER_TEXT = "Which box contains the key?"


def time_call(function, *args, **kwargs):
    torch.accelerator.synchronize()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    torch.accelerator.synchronize()
    return result, time.perf_counter() - start


def measure_bandwidth(device):
    """Return the bytes per second of a large copy, counting reads and writes."""
    source = torch.randn(2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(time_call(target.copy_, source)[1] for _ in range(5))


@torch.inference_mode()
def prefill_with_transformers(model, ids):
    """Return the keys and values of `ids` by layer, written a few prompts at a time."""
    layers, prompts_per_call = None, max(1, _PREFILL_TOKENS // ids.shape[1])
    for start in range(0, len(ids), prompts_per_call):
        written = plain.write(model.model, ids[start : start + prompts_per_call])
        layers = layers or [[part.new_empty(len(ids), *part.shape[1:]) for part in layer] for layer in written]
        for targets, sources in zip(layers, written, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target[start : start + prompts_per_call] = source
    return layers


@torch.inference_mode()
def reply_with_transformers(model, cache, turn_ids, reply_ids, goal_positions, direction, layer):
    """Return the GAR of a reply. It is fed kvlab's tokens, since rounding changes a random model's greedy choice."""
    hook = model.model.layers[layer].register_forward_pre_hook(lambda _, args: (args[0] + direction, *args[1:]))
    hidden, mass = model.model(turn_ids, **cache).last_hidden_state, 0
    model.set_attn_implementation("eager")
    for tokens in reply_ids.split(1, dim=1):
        model.lm_head(hidden[:, -1]).argmax(-1).tolist()
        output = model.model(tokens, output_attentions=True, **cache)
        hidden = output.last_hidden_state
        mass += torch.stack(output.attentions, dim=1)[:, :, :, 0, goal_positions].sum(-1, dtype=torch.float32)
    model.set_attn_implementation("sdpa")
    hook.remove()
    return mass / reply_ids.shape[1]


def run(rig, count, length, rounds):
    lm, model, layer = rig.lm, rig.model, rig.lm.num_layers // 2
    systems = [
        {"goal": "Keep track of the boxes.", "notes": "".join(Random(index).choices(WORDS, k=100 * length))}
        for index in range(count)
    ]
    direction = torch.randn(lm.hidden_size, generator=torch.Generator().manual_seed(0)).to(lm.device, lm.dtype)
    settings = {
        "max_new_tokens": _REPLY_TOKENS,
        "edits": [kvlab.add_residual(None, direction, layers=layer)],
        "watch": "goal",
    }
    bandwidth = measure_bandwidth(lm.device)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    conversation, prefill_seconds = time_call(kvlab.Conversation.start, lm, systems)
    system_length = len(conversation.cache.input_ids[0])
    print(f"  {count} conversations of {system_length} tokens, and replies of {_REPLY_TOKENS}")
    reply_seconds = [time_call(conversation.reply, _USER_TEXT, **settings)[1] for _ in range(rounds)]
    conversation = conversation.reply(_USER_TEXT, **settings)
    gar, goal_positions = conversation.attention["goal"], conversation.cache.positions("goal")[0]
    is_complete = [len(positions) == _REPLY_TOKENS for positions in conversation.reply_positions.positions]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, conversation.cache.input_ids)), True).to(lm.device)
    weight_bytes = sum(weight.nbytes for name, weight in lm.model.named_parameters() if "embed" not in name)
    floor_seconds = (weight_bytes + conversation.cache.nbytes) / bandwidth
    for _ in range(_EXTRA_TURNS):
        conversation = conversation.reply(_USER_TEXT, **settings)
    peak_bytes, cache_bytes = torch.cuda.max_memory_allocated() - baseline_bytes, conversation.cache.nbytes
    del conversation

    layers, script_prefill_seconds = time_call(prefill_with_transformers, model, ids[:, :system_length])
    cache = plain.past(model.model, layers)
    del layers
    turn_ids, reply_ids = ids[:, system_length:-_REPLY_TOKENS], ids[:, -_REPLY_TOKENS:]
    expected, script_seconds = time_call(
        reply_with_transformers, model, cache, turn_ids, reply_ids, goal_positions, direction, layer
    )
    error = float((gar - expected)[is_complete].norm() / expected[is_complete].norm())
    assert error < 0.05, error

    token_seconds = median(reply_seconds) / _REPLY_TOKENS
    print(f"  prefill: transformers {script_prefill_seconds:.3f} s, kvlab {prefill_seconds:.3f} s")
    print(
        f"  ms per token, with the user's turn: transformers {1e3 * script_seconds / _REPLY_TOKENS:.1f}, "
        f"kvlab {1e3 * token_seconds:.1f} (first reply {1e3 * reply_seconds[0] / _REPLY_TOKENS:.1f}), "
        f"floor {1e3 * floor_seconds:.1f} at {bandwidth / 1e12:.2f} TB/s, ratio {token_seconds / floor_seconds:.2f}"
    )
    print(
        f"  GAR differs by {error:.1%}. After {_EXTRA_TURNS} more turns the peak is {peak_bytes / 1e9:.2f} GB, "
        f"{peak_bytes / cache_bytes:.2f}x the cache"
    )
