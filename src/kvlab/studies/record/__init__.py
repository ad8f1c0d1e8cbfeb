"""Record and address: what a forward pass leaves in an operation's cache."""

from kvlab.studies.base import Study
from kvlab.studies.record.conclusion import conclude
from kvlab.studies.record.runs import MODELS, runs

STUDY = Study(
    "Record and address",
    "“Written as a Record, Read as an Address: What a Forward Pass Leaves in an Operation's KV Cache” "
    "(arXiv 2609.24635)",
    MODELS,
    runs,
    conclude,
)
