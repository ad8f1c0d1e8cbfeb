"""A conversation study: greedy replies, GAR and side questions at every turn, under three closures."""

from functools import cache, partial

import plain
import torch
from timing import KVLAB, ours_on, race

import kvlab

CLOSURES = ("none", "window_sink", "goal")
REPLY_TOKENS = 8
_eager = cache(lambda rig: rig.stock(attn_implementation="eager"))


class Batch:
    """One growing cache. Padding leaves holes in it, so each column remembers its position, or -1."""

    def __init__(self, model, closure, window, goals):
        self.model, self.closure, self.window, self.goals = model, closure, window, goals
        self.cache, self.columns = plain.past(model.model), goals.new_zeros(len(goals), 0)

    def run(self, rows, keep=True, **settings):
        """The logits at each row's end, and the model's output."""
        ids = torch.nn.utils.rnn.pad_sequence([self.goals.new_tensor(row) for row in rows], True, -1, "left")
        positions = ((self.columns >= 0).sum(1, keepdim=True) + (ids >= 0).cumsum(1) - 1).masked_fill(ids < 0, -1)
        columns = torch.cat([self.columns, positions], dim=1)
        self.in_goal = (columns >= self.goals[:, :1]) & (columns < self.goals[:, 1:])
        limited = {"none": columns < 0, "window_sink": columns > 0, "goal": self.in_goal}[self.closure]
        back = positions[:, :, None] - columns[:, None]
        hidden = (back < 0) | (columns < 0)[:, None] | (limited[:, None] & (back >= self.window))
        mask = (hidden * torch.finfo(self.model.dtype).min).to(self.model.dtype)[:, None]
        (stored,) = self.cache.values()
        cache = (
            self.cache if keep else plain.past(self.model.model, [(each.keys, each.values) for each in stored.layers])
        )
        output = self.model.model(ids.clamp(min=0), mask, positions.clamp(min=0), **cache, **settings)
        self.columns = columns if keep else self.columns
        return self.model.lm_head(output.last_hidden_state[:, -1]), output


@torch.inference_mode()
def plain_study(model, tokenizer, task, window):
    episodes, found = task.examples("test"), {}
    encode = partial(tokenizer.encode, add_special_tokens=False)
    leads = [f"<|im_start|>system\n{each.system['instruction']}{each.system['notes']}" for each in episodes]
    systems = [encode(lead + each.system["goal"]) for lead, each in zip(leads, episodes, strict=True)]
    goals = torch.tensor(
        [[len(encode(lead)), len(ids)] for lead, ids in zip(leads, systems, strict=True)], device=model.device
    )

    def said(text):
        return f"<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"

    for closure in CLOSURES:
        batch = Batch(model, closure, window, goals)
        batch.run(systems)
        for turn in range(task.turns):
            for asked in (
                zip(*(each.questions for each in episodes), strict=True)
                if turn % task.ask_every == 0 or turn == task.turns - 1
                else ()
            ):
                batch.run([encode(said(each.text) + each.answer_prefix) for each in asked], keep=False)[0].argmax(-1)
            logits, _ = batch.run([encode(said(each.turns[turn].text)) for each in episodes])
            going, total, count = torch.ones(len(episodes), dtype=torch.bool, device=model.device), 0, 0
            for _ in range(REPLY_TOKENS):
                tokens = logits.argmax(-1)
                if not (going := going & (tokens != tokenizer.eos_token_id)).any():
                    break
                logits, output = batch.run(tokens.masked_fill(~going, -1)[:, None].tolist(), output_attentions=True)
                weights = torch.stack(output.attentions).float().mean((0, 2, 3))
                total, count = total + (weights * batch.in_goal).sum(1) * going, count + going
            found |= {
                (closure, each.name, turn + 1): float(gar) for each, gar in zip(episodes, total / count, strict=True)
            }
    return found


def run(rig, count, length, rounds):
    settings = {"turns": 4 * length, "ask_every": 2 * length, "reply_tokens": REPLY_TOKENS, "temperature": 0}
    make_task, window = partial(kvlab.Retention, test_size=2 * count, **settings), 96 * length
    (task := make_task()).use_tokenizer(rig.lm.blueprint.tokenizer)
    print(f"  {2 * count} episodes of {task.turns} turns, under {len(CLOSURES)} closures")

    def ours():
        """The whole intervention, with its probes and intervals."""
        rows = kvlab.Closure(closures=CLOSURES, window=window).run(rig.lm, make_task()).rows
        return {(row["closure"], row["example"], row["turn"]): row["gar"] for row in rows if "gar" in row}

    theirs = partial(plain_study, _eager(rig), rig.lm.tokenizer, task, window)
    outputs = race({"transformers, one cache": theirs} | ours_on(rig.lm, ours), rounds)
    # kvlab tokenizes each reply again, as a chat would, so a conversation can take another turn.
    same = [abs(gar - (outputs[KVLAB][key] or 0)) < 1e-4 for key, gar in outputs["transformers, one cache"].items()]
    print(f"  GAR is the same in {sum(same)} of {len(same)} replies")
    assert rig.lm.dtype != torch.float32 or sum(same) > 0.7 * len(same)
