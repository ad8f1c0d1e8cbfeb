"""The source trace: when a model says where its answer came from, what is it reading?"""

from kvlab.studies.base import Study
from kvlab.studies.source.conclusion import conclude
from kvlab.studies.source.runs import MODELS, runs

STUDY = Study(
    "The source trace",
    "“Context or Knowledge: How LLMs Attribute Their Own Answers” (Afendulev et al., arXiv 2610.32109)",
    MODELS,
    runs,
    conclude,
)
