"""Close a conversation's attention to its goal in several ways, and see what survives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvlab.analysis.metrics import Row, matching
from kvlab.engine.loading import Blueprint, inspect
from kvlab.engine.model import LanguageModel
from kvlab.errors import KvlabError, require_choice, require_count
from kvlab.interventions.attention import accessibility, crossover, decodability, judge, outcomes
from kvlab.interventions.attention.episodic import OnEpisodes
from kvlab.interventions.attention.masks import AFTER, BEFORE, CLOSURES, NONE, WINDOW_SINK, ClosureMask
from kvlab.interventions.attention.talks import Talks
from kvlab.interventions.trial import Item, Lab, Trial
from kvlab.prompts.tokens import Tokens
from kvlab.reporting import attention_figures as figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.base import Task
from kvlab.tasks.episodes import GOAL


@dataclass(kw_only=True)
class Closure(OnEpisodes):
    closures: Sequence[str] = CLOSURES
    sweep: Sequence[int] = ()  # further windows, each keeping the sink
    threshold: float = 0.1  # GAR has crossed once it is under this share of the first turn's
    judge: str | None = None  # a model's name or folder

    def masks(self, task: Task) -> list[ClosureMask]:
        named = [ClosureMask(closure, self.window_for(task)) for closure in self.closures]
        return list(dict.fromkeys([*named, *(ClosureMask(WINDOW_SINK, window) for window in self.sweep)]))

    def check(self, trial: Trial) -> None:
        super().check(trial)
        if not all(isinstance(each, list | tuple) for each in (self.closures, self.sweep)) or not self.closures:
            raise KvlabError("Give lists, as in 'intervention.closures=[none,goal]' 'intervention.sweep=[96,128]'.")
        for mask in self.masks(trial.task):
            require_choice("closure", mask.closure, CLOSURES)
            require_count("Each window of intervention.sweep", mask.window)
            if mask.window < (least := max(_to_first_reply(item.prompt) for item in trial.test)):
                raise KvlabError(
                    f"A window of {mask.window} hides part of the goal from the first reply, so no turn would be "
                    f"open. Use {least} or more."
                )
        crossover.check_threshold(self.threshold)
        if self.judge and trial.test[0].questions:
            raise KvlabError("A judge labels the replies of persona and policy. Facts need none: leave it out.")
        if self.judge:
            self._judge(trial).tokenizer.encode(judge.prompt("", "", ""))

    def measure(self, lab: Lab) -> Result:
        masks, window = self.masks(lab.trial.task), self.window_for(lab.trial.task)
        parts = lab.each(self.name, self.groups(lab, lab.trial.test), partial(self._talk, lab))
        by_mask = [[part[index] for part in parts] for index in range(len(masks))]
        rows = [row for some in by_mask for part in some for row in part["rows"]]
        if self.judge:
            rows = judge.judged(LanguageModel(self._judge(lab.trial)), rows)
        replies = matching(rows, kind=outcomes.REPLY)
        crossings = crossover.by_conversation(replies, matching(rows, kind=outcomes.ANSWER), self.threshold)
        metrics = outcomes.summary(rows) + judge.summary(rows)
        metrics += accessibility.summary(replies) + crossover.summary(crossings)
        for mask, some in zip(masks, by_mask, strict=True):
            if mask.window == window:
                stream, words = (torch.cat([part[key] for part in some]) for key in ("stream", "words"))
                probed = decodability.summary(
                    matching(rows, **mask.labels), stream, words, self.permutations, self.seed
                )
                metrics += [row | mask.labels for row in probed]
        metrics, rows = ([row | {"intervention": self.name} for row in some] for some in (metrics, rows + crossings))
        findings = list(self._findings(matching(metrics, window=window)))
        return Result(metrics, rows, findings, figures.of_closure(self.name, window, metrics))

    def _talk(self, lab: Lab, items: Sequence[Item]) -> list[dict[str, Any]]:
        talks, masks = Talks(lab, items), self.masks(lab.trial.task)
        found = {
            mask: {
                "rows": list(outcomes.rows_of(talks, mask, turns)),
                "stream": turns[-1].stream if mask.window == masks[0].window else None,
                "words": decodability.mean_embeddings(lab.lm, turns[-1].ids, mask.window),
            }
            for mask, turns in talks.under(masks)
        }
        return [found[mask] for mask in masks]

    def _judge(self, trial: Trial) -> Blueprint:
        return inspect(str(self.judge), device=trial.blueprint.device)

    def _findings(self, metrics: Sequence[Row]) -> Iterator[str]:
        main = "recall" if matching(metrics, metric="recall") else "violation"
        before, after = (matching(metrics, metric=main, phase=phase) for phase in (BEFORE, AFTER))
        listed = "; ".join(
            f"{late['closure']} {with_interval(early)} to {with_interval(late)}"
            for early, late in zip(before, after, strict=True)
        )
        advice = "" if any(row["n"] for row in after) else " It never does: raise task.turns, or lower the window."
        yield f"{main.capitalize()} before and after the window passes the goal: {listed}.{advice}"
        if NONE in self.closures:
            yield accessibility.finding(matching(metrics, closure=NONE))
        yield (
            "Probes of the last turn's outcome: "
            + "; ".join(
                f"{row['closure']}, " + (f"no AUC ({row['reason']})" if "reason" in row else _probed(metrics, row))
                for row in matching(metrics, metric="peak_auc")
            )
            + "."
        )


def _to_first_reply(prompt: Tokens) -> int:
    return prompt.positions("reply1")[0] - prompt.positions(GOAL)[0] + 1


def _probed(metrics: Sequence[Row], peak: Row) -> str:
    layer, p = (
        matching(metrics, metric=name, closure=peak["closure"])[0]["value"] for name in ("peak_layer", "peak_p")
    )
    return f"AUC {with_interval(peak)} at layer {layer} (p = {p:.3f} against shuffles)"
