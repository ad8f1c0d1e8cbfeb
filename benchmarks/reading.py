"""Evaluation under every view, and generation from an edited cache."""

import plain
import torch
from rig import WORDS, Shelves
from timing import KVLAB, ours_on, race

import kvlab

_NEW_TOKENS = 24
_BATCH_TOKENS = 8192


def views(rig, count, length, rounds):
    task = Shelves(8 * count, 6 * length + length // 2)
    examples, model = task.examples("test"), rig.model
    prompts, spans = rig.ids(task, [each.spans for each in examples])
    questions = rig.tokens(question.text for each in examples for question in each.questions).unflatten(0, (-1, 2))
    answers = torch.tensor([[WORDS.index(question.answer) for question in each.questions] for each in examples])
    words = rig.tokens(WORDS)[:, 0]
    seen = torch.ones(3, prompts.shape[1] + questions.shape[2], dtype=torch.bool, device=model.device)
    seen[1:, spans["state"]] = seen[2, spans["op"]] = False
    print(f"  3 views of 2 questions on {len(prompts)} prompts of {prompts.shape[1]} tokens")

    @torch.inference_mode()
    def by_hand():
        """Each prompt is written once, and each view reads both questions in one batch."""
        logits = []
        for batch in torch.arange(len(prompts)).split(_BATCH_TOKENS // prompts.shape[1]):
            cache = [
                [part.repeat_interleave(2, 0) for part in layer] for layer in plain.write(model.model, prompts[batch])
            ]
            ids = questions[batch].flatten(0, 1)
            passes = (model.model(ids, mask.expand(len(ids), -1), **plain.past(model.model, cache)) for mask in seen)
            logits.append(torch.stack([model.lm_head(each.last_hidden_state[:, -1])[:, words] for each in passes]))
        scores, own = torch.cat(logits, dim=1).float().cpu(), answers.flatten().expand(3, -1)[..., None]
        return scores.gather(2, own)[..., 0] - scores.scatter(2, own, -torch.inf).amax(2)

    def ours():
        rows = kvlab.Recovery().run(rig.lm, Shelves(task.count, task.lines)).rows
        found = {(row["view"], row["example"], row["question"]): row["logit_diff"] for row in rows}
        asked = [(each.name, question.text) for each in examples for question in each.questions]
        return torch.tensor([[found[view, *each] for each in asked] for view in task.views])

    rig.assert_close(race({"transformers, reused cache": by_hand} | ours_on(rig.lm, ours), rounds))


def generation(rig, count, length, rounds):
    """Nothing can be shared here, so one prompt is the hardest case."""
    task, model, lm = Shelves(count, 6 * length + length // 2), rig.model, rig.lm
    sides = [[getattr(each, side) for each in task.examples("test")] for side in ("spans", "donor")]
    (mine, spans), (donors, _) = (rig.ids(task, some) for some in sides)
    question = task.examples("test")[0].questions[0].text
    ids = torch.cat([mine, rig.tokens([question] * count)], dim=1)
    print(f"  {_NEW_TOKENS} tokens after {count} prompts of {mine.shape[1]} tokens")

    @torch.inference_mode()
    def by_hand():
        written = plain.write(model.model, torch.cat([mine, donors]))
        for part in (part for layer in written for part in layer):
            part[:count, :, spans["op"]] = part[count:, :, spans["op"]]
        cache = plain.past(model.model, [[part[:count] for part in layer] for layer in written])
        grown = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False, **cache
        )
        return lm.tokenizer.batch_decode(grown[:, ids.shape[1] :], skip_special_tokens=True)

    def ours():
        own, donor = (lm.write([task.prompt(each) for each in some]) for some in sides)
        return lm.generate(own.transplant(donor, "op"), question, max_new_tokens=_NEW_TOKENS)

    outputs = race({"transformers, generate": by_hand} | ours_on(rig.lm, ours), rounds)
    assert lm.dtype != torch.float32 or all(each == outputs[KVLAB] for each in outputs.values())
