"""Can a linear probe read the phase from the residual stream, at its token and before it is written?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import numpy as np

from kvlab.analysis.metrics import Row, matching, summarize
from kvlab.analysis.probes import ridge_probe
from kvlab.errors import KvlabError
from kvlab.interventions.scratchpad.register import AtPhase
from kvlab.interventions.trial import Item, Lab, Trial
from kvlab.reporting import figures
from kvlab.reporting.result import Result
from kvlab.reporting.tables import with_interval
from kvlab.tasks.transitions import Transitions

BEFORE, AT = SITES = ("before_phase", "at_phase")
_PROBED = "probed"


@dataclass(kw_only=True)
class StateProbe(AtPhase):
    """It is fitted on every step of the calibration sequences, and tested on one step of each test sequence."""

    def check(self, trial: Trial) -> None:
        trial.fit = [self._marked(trial, item, every_step=True) for item in trial.fit]
        trial.test = [self._marked(trial, item, every_step=False) for item in trial.test]
        if len(set(_phases(trial.fit))) < 2:
            raise KvlabError(
                "The calibration sequences show only one phase, so there is nothing to probe. "
                "Skip it and the edit: interventions.state_probe=null interventions.state_edit=null."
            )

    def measure(self, lab: Lab) -> Result:
        trial, layers = lab.trial, range(lab.lm.num_layers)
        fitted_on, batches = zip(*self._features(lab, trial.fit), strict=True)
        phases, features = _phases([item for some in fitted_on for item in some]), np.concatenate(batches)
        probes = {
            (site, layer): ridge_probe(lab.lm.hidden_size).fit(features[:, layer, index], phases)
            for index, site in enumerate(SITES)
            for layer in layers
        }
        floor = trial.task.floor([item.questions[0] for item in trial.test], "open")
        rows: list[Row] = []
        for items, features in self._features(lab, trial.test):
            for (site, layer), probe in probes.items():
                guesses = probe.predict(features[:, layer, SITES.index(site)]).tolist()
                rows += [
                    {"example": item.example.name, "unit": item.example.unit, "answer": phase, "chosen": guess}
                    | {
                        "intervention": self.name,
                        "site": site,
                        "layer": layer,
                        "accuracy": guess == phase,
                        "floor": floor,
                    }
                    for item, phase, guess in zip(items, _phases(items), guesses, strict=True)
                ]
        cells = summarize(rows, ["accuracy"], ["intervention", "site", "layer"])
        at, before = (
            {key: value for key, value in row.items() if key != "layer"} | {"layers": str(layer)}
            for site, layer in ((AT, self.own_layer(trial)), (BEFORE, layers[-1]))
            for row in matching(cells, site=site, layer=layer)
        )
        finding = (
            f"A probe reads {with_interval(at)} of phases at their own token in layer {at['layers']}, and "
            f"{with_interval(before)} one token earlier in layer {before['layers']} (guessing floor {floor:.2f})."
        )
        return Result([at, before, *cells], rows, [finding], {self.name: partial(figures.phase_by_layer, self.name)})

    def _marked(self, trial: Trial, item: Item, every_step: bool) -> Item:
        """The scratchpad through the probed steps, in which one span holds the two sites of each."""
        assert isinstance(trial.task, Transitions)
        task, name, count = trial.task, item.example.name, len(item.example.steps)
        steps = range(1, count + 1) if every_step else [Random(f"{self.seed} {name}").randint(1, count)]
        prompt = trial.blueprint.tokenizer.encode(task.prompt(task.spans(task.walks[name], steps[-1])), name)
        sites = {at for step in steps for at in prompt.positions([f"step{step}.bar[-1]", f"step{step}.phase[-1]"])}
        owners = tuple(_PROBED if at in sites else owner for at, owner in enumerate(prompt.owners))
        prompt = replace(prompt, owners=owners, declared=(*prompt.declared, _PROBED))
        return replace(item, prompt=prompt, questions=tuple(item.example.steps[step - 1] for step in steps))

    def _features(self, lab: Lab, items: Sequence[Item]) -> Iterator[tuple[Sequence[Item], np.ndarray]]:
        """[probed steps, layers, sites, hidden]."""
        for batch in lab.batches(items, self.name):
            states = lab.lm.residuals([item.prompt for item in batch.items], _PROBED)
            yield batch.items, states.unflatten(2, (-1, len(SITES))).transpose(1, 2).flatten(0, 1).cpu().numpy()


def _phases(items: Sequence[Item]) -> list[str]:
    return [question.answer.strip().partition("|")[2] for item in items for question in item.questions]
