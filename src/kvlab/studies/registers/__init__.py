"""Scratchpad registers: does a model compute from the states that it writes down?"""

from kvlab.studies.base import Study
from kvlab.studies.registers.conclusion import conclude
from kvlab.studies.registers.runs import MODELS, runs

STUDY = Study(
    "Scratchpad registers",
    "“Do Models Read What They Write? Causal Registers in Scratchpad Reasoning” (arXiv 2606.29522, version 1)",
    MODELS,
    runs,
    conclude,
)
