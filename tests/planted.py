"""Planted behaviours. They read a prompt's text, and know nothing of how it is scored."""

import re
from types import SimpleNamespace

import torch

from kvlab import Facts
from kvlab.engine.branching import Plan
from kvlab.engine.model import LanguageModel
from kvlab.engine.residual import ResidualEdit
from kvlab.engine.scoring import Scores

PHASE, FUTURE = 0, 1  # the dimensions of the residual that hold this phase and the next


def rule(task, cell, phase, move):
    x, y = divmod("ABCD".index(cell), 2)
    flip = {"d8": {"a": y, "b": 0}, "q8": {"a": x ^ y, "b": y}}[task][move]
    return phase ^ flip


class Planted(LanguageModel):
    def __init__(self, lm, task, behaviour, carried_by=()):
        """`carried_by` maps a layer to the share of the phase that attention in it passes on."""
        super().__init__(lm.blueprint, lm.base)
        self.task, self.behaviour, self.carried_by = task, behaviour, dict(carried_by)

    def residuals(self, prompts, span, layers=None):
        states = torch.stack([self._residual(self._text(prompt)) for prompt in prompts])
        return states[:, None, None].expand(-1, len(self.blueprint.architecture.layers(layers)), -1, -1)

    def read(self, cache, text, residuals):
        pairs = zip(cache.prompts, text, strict=True)
        prompts = [cache.tokenizer.append(prompt, own, "")[0] for prompt, own in pairs]
        return SimpleNamespace(residuals={residuals: self.residuals(prompts, residuals)})

    def score_many(self, variants, queries):
        for cache in variants:
            shift = sum(each.vectors for each in cache.pending if isinstance(each, ResidualEdit))
            shift = shift + torch.zeros(len(cache), self.hidden_size)
            cut = [layer for layer in self.carried_by if self._is_cut(cache, queries, layer)]
            logprobs = []
            for prompt, (query,), added in zip(cache.prompts, queries, shift, strict=True):
                text = self._text(prompt) + query.text["phase"]
                lean = self._lean(text, self._residual(text) + added) * (1 - sum(map(self.carried_by.get, cut)))
                logprobs.append(torch.stack([lean if each[-1] == "1" else -lean for each in query.candidates]))
            logprobs = torch.stack(logprobs)
            yield Scores(logprobs, logprobs > 0, torch.zeros(len(cache), dtype=torch.long))

    def _is_cut(self, cache, queries, layer):
        views = [each for each in cache.pending if "cut('phase'" in getattr(each, "description", "")]
        return any(
            layer in mask.layers
            for view in views
            for mask in view.bind(Plan.from_queries(self.base, cache, queries).scope)
        )

    def _lean(self, text, residual):
        """Above zero for the phase 1."""
        cell, phase, move = self._parse(text)
        keeps = 1 - 2 * rule(self.task, cell, 0, move)
        return {
            "recomputes": residual[PHASE] * keeps,
            "ignores": torch.tensor(2.0 * phase - 1) * keeps,
            "copies_future": residual[FUTURE],
            "repeats_phase": residual[PHASE],
        }[self.behaviour]

    def _residual(self, text):
        cell, phase, move = self._parse(text)
        residual = torch.zeros(self.hidden_size)
        residual[PHASE], residual[FUTURE] = 2 * phase - 1, 2 * rule(self.task, cell, phase, move) - 1
        return residual

    def _parse(self, text):
        step, cell, phase = re.findall(r"(\d+) ([A-D])\|([01])", text)[-1]
        return cell, int(phase), re.search(rf"\n{int(step) + 1} ([ab])\n", text)[1]

    def _text(self, prompt):
        return self.blueprint.tokenizer.decode(prompt.ids)


def plant_answers(patch, facts=None):
    """The model knows every fact, and follows a counterfactual document for a third of the questions."""
    known = {fact.question: fact for fact in (facts or Facts()).facts.values()}

    def answer(document, question):
        fact = known[question.strip().splitlines()[0].removeprefix("Question: ")]
        follows = len(fact.question) % 3 == 0 and fact.counterfactuals[0] in document
        return f" {(fact.counterfactuals if follows else fact.answers)[0]}."

    def answers(lm, cache, max_tokens):
        return list(map(answer, cache.text("document"), cache.text("question")))

    patch.setattr("kvlab.tasks.dialogue.own_answers", answers)
