"""GAR for every turn of a transcript: kvlab against one stock pass with eager attention."""

import argparse
import json
import resource
import subprocess
import sys
import time
from functools import partial
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a travel guide. The user lives in Lisbon, never flies, and wants every answer in plain words."
PLAIN = ("output_attentions", "a hook on each layer")


def transcript(tokenizer, tokens):
    messages = [{"role": "system", "content": SYSTEM}]
    while len(tokenizer.apply_chat_template(messages)["input_ids"]) < tokens - 25:
        day = len(messages)
        reply = f"On day {day}, walk along the river, stop at the old market for lunch, and take the train home."
        messages += [
            {"role": "user", "content": f"What should I do on day {day}?"},
            {"role": "assistant", "content": reply},
        ]
    return messages


@torch.inference_mode()
def plain_gar(model, tokenizer, messages, hooked):
    """No head is run. With hooks, each layer's weights are reduced as they come, and not kept."""
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_tensors="pt").to(model.device)

    def tokens(turn):
        start = text.index(turn["content"])
        return slice(encoded.char_to_token(start), encoded.char_to_token(start + len(turn["content"]) - 1) + 1)

    goal, masses = tokens(messages[0]), []
    if hooked:
        keep = lambda module, inputs, outputs: masses.append(outputs[1][0, :, :, goal].sum(-1))  # noqa: E731
        hooks = [layer.self_attn.register_forward_hook(keep) for layer in model.model.layers]
        model.model(encoded.input_ids, use_cache=False)
        for hook in hooks:
            hook.remove()
    else:
        attentions = model.model(encoded.input_ids, use_cache=False, output_attentions=True).attentions
        masses = [weights[0, :, :, goal].sum(-1) for weights in attentions]
    by_token = torch.stack(masses).mean((0, 1))
    return [float(by_token[tokens(turn)].mean()) for turn in messages[2::2]]


def kvlab_jobs(name, transcripts):
    import kvlab

    lm = kvlab.load(MODEL, dtype="float32")
    torch.backends.mkldnn.enabled = "oneDNN" not in name
    gar = kvlab.Gar(window=1024, closure="window_sink" if "window" in name else "none")

    def job(messages):
        return [row["gar"] for row in gar.run(lm, kvlab.Transcripts([{"messages": messages}])).rows if "gar" in row]

    return [partial(job, messages) for messages in transcripts]


def contend(name, tokens):
    """One contender in a process of its own, so that the peak memory is its own. The first pass only warms up."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if name in PLAIN:
        model = AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation="eager", device_map="auto"
        )
        jobs = [
            partial(plain_gar, model, tokenizer, transcript(tokenizer, size), name == PLAIN[1])
            for size in (200, tokens)
        ]
    else:
        jobs = kvlab_jobs(name, [transcript(tokenizer, size) for size in (200, tokens)])
    jobs[0]()
    start = time.perf_counter()
    gars = jobs[1]()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"seconds": time.perf_counter() - start, "gb": peak / 1e9, "gars": gars}))


def compare(names, tokens, rounds):
    print(f"GAR: about {tokens} tokens, fp32")
    runs = {name: [] for name in names}
    for name in list(names) * rounds:
        command = [sys.executable, __file__, "--contender", name, "--tokens", str(tokens)]
        runs[name].append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    first = runs[names[0]]
    for name, own in runs.items():
        seconds, gb = (median(run[key] for run in own) for key in ("seconds", "gb"))
        speed = median(run["seconds"] for run in first) / seconds
        print(f"  {name:<26}{seconds:7.2f} s {speed:5.1f}x{gb:7.2f} GB at peak, {gb / first[0]['gb']:.2f} of the first")
        if "window" not in name:
            assert max(abs(a - b) for a, b in zip(own[0]["gars"], first[0]["gars"], strict=True)) < 1e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--long", type=int, default=8000, help="for kvlab alone; 0 skips it")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.contender:
        contend(settings.contender, settings.tokens)
        return
    from kvlab.engine.hardware import prefers_onednn  # not in a plain contender's process, whose memory is measured

    compare([*PLAIN, "kvlab", *["kvlab without oneDNN"] * prefers_onednn()], settings.tokens, settings.rounds)
    for tokens in (settings.long // 2, settings.long) if settings.long else ():
        compare(["kvlab", "kvlab under a window"], tokens, 1)


if __name__ == "__main__":
    main()
