"""What did a language model write into its KV cache, and what does it read back?"""

from importlib import import_module
from typing import Any

# Imported on first use, so that the commands can parse their arguments before torch loads.
_HOMES = {
    "errors": ["KvlabError"],
    "analysis.metrics": ["summarize"],
    "prompts.chat": ["chat"],
    "prompts.tokens": ["At"],
    "engine.cache": ["Cache"],
    "engine.conversation": ["Conversation"],
    "engine.model": ["LanguageModel", "Reading", "load"],
    "engine.residual": ["add_residual", "set_residual"],
    "engine.trees": ["Query"],
    "engine.views": ["View", "cut", "hide", "only", "window"],
    "tasks.base": ["Task"],
    "tasks.examples": ["Example", "Question"],
    "tasks.boxes": ["Boxes"],
    "tasks.code": ["Code"],
    "tasks.conduct": ["Persona", "Policy"],
    "tasks.dynamicqa": ["DynamicQA"],
    "tasks.facts": ["Facts"],
    "tasks.file": ["FileTask"],
    "tasks.gsm8k": ["Gsm8k"],
    "tasks.retention": ["Complexity", "Retention"],
    "tasks.tomi": ["Tomi"],
    "tasks.transcripts": ["Transcripts"],
    "tasks.transitions": ["Transitions"],
    "interventions.attention.closure": ["Closure"],
    "interventions.attention.gar": ["Gar"],
    "interventions.attention.steering": ["ProbeSteering"],
    "interventions.base": ["Intervention"],
    "interventions.footprint": ["Footprint"],
    "interventions.knockout": ["Knockout"],
    "interventions.locate": ["Locate"],
    "interventions.probe": ["Probe"],
    "interventions.recovery": ["Recovery"],
    "interventions.routing": ["Routing"],
    "interventions.scratchpad.own_prefix": ["OwnPrefix"],
    "interventions.scratchpad.state_edges": ["StateEdges"],
    "interventions.scratchpad.state_edit": ["StateEdit"],
    "interventions.scratchpad.state_probe": ["StateProbe"],
    "interventions.scratchpad.tracking": ["Tracking"],
    "interventions.source.report": ["Report"],
    "interventions.source.steering": ["AnswerSteering"],
    "interventions.source.trace": ["SourceTrace"],
    "interventions.steer": ["Steer"],
    "interventions.transplant": ["Transplant"],
    "reporting.result": ["Result"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"kvlab.{home}"), name)
    raise AttributeError(f"module 'kvlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
