"""Attention closure: when does a model stop attending to its instructions, and what survives?"""

from kvlab.studies.attention.conclusion import conclude
from kvlab.studies.attention.runs import MODELS, runs
from kvlab.studies.base import Study

STUDY = Study(
    "Attention closure",
    "“When Attention Closes: How LLMs Lose the Thread in Multi-Turn Interaction” (Dongre et al., arXiv 2605.12922)",
    MODELS,
    runs,
    conclude,
)
