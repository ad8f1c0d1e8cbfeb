"""What every task gives: examples in splits, and the views that a reader may be limited to."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from lightning import LightningDataModule

from kvlab.engine.model import LanguageModel
from kvlab.engine.trees import Query
from kvlab.errors import MAX_COUNT, KvlabError, require_choice, require_count, require_flag, require_seed
from kvlab.prompts.chat import chat, open_answer
from kvlab.prompts.spans import TEMPLATE, Text
from kvlab.prompts.tokenizer import Prompt, SpanTokenizer
from kvlab.tasks.batches import Batches
from kvlab.tasks.examples import Example, Question
from kvlab.tasks.splitting import split_in_halves

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {name: name for name in SPLITS} | {"validation": "val", "valid": "val", "dev": "val"}
INSTRUCTION = "instruction"


class Task(LightningDataModule, ABC):
    """A subclass makes `examples`, and names the span that an isolated reader sees."""

    operation_span = "op"
    donor_advice = "give the examples donors"
    train_roles: Sequence[str] | None = None  # the questions to train on, and to intervene on by default; None is all
    whole_word = False  # train and score the end of each answer, even where the candidates do not require it
    is_randomly_ordered = False  # `make_examples` draws independently, so any first examples are a fair sample
    keeps_file_order = False  # examples come in the order of their rows, as an early checkpoint requires
    has_operation = True  # a span that a reader can be isolated on
    measured_by = "Recovery"  # the intervention that training and evaluating always run
    has_steps = False  # its examples have a scratchpad
    leads_are_given = False  # a step's lead is news, which a model can't be asked to predict
    question_in_reply = False  # under a chat template, a question starts the reply; otherwise it ends the user's turn

    def __init__(self, *, instruction: str = "", chat: bool = False, batch_size: int = 16, seed: int = 0) -> None:
        super().__init__()
        require_count("task.batch_size", batch_size)
        require_flag("task.chat", chat)
        require_seed(seed)
        self.instruction, self.chat, self.batch_size, self.seed = str(instruction or ""), chat, batch_size, seed
        self.unusable: Counter[str] = Counter()  # records of the data that give no example, by reason
        self._examples: dict[str, list[Example]] = {}

    @abstractmethod
    def make_examples(self, split: str) -> list[Example]: ...

    def examples(self, split: str) -> list[Example]:
        require_choice("split", split, SPLITS)
        if split not in self._examples:
            self._examples[split] = self.make_examples(split)
        return self._examples[split]

    def use_tokenizer(self, tokenizer: SpanTokenizer) -> None:
        """Called before any example is asked for, in case their text depends on it."""

    def lessons(self) -> list[Example]:
        """The examples that a regime trains on."""
        return self.examples("train")

    def write_lessons(self, lm: LanguageModel) -> bool:
        """Let the base model complete the lessons, and say whether they changed."""
        return False

    def completed(self, lm: LanguageModel, examples: Sequence[Example]) -> Sequence[Example]:
        """The examples, with any text that the model itself must give."""
        return examples

    @property
    def views(self) -> dict[str, list[str] | None]:
        """Allow-lists, since any token after a hidden span carries that span's content. None shows everything."""
        return {"open": None, "op_only": [*self.lead_spans, self.operation_span], "blocked": self.lead_spans}

    @property
    def lead_spans(self) -> list[str]:
        """All that comes before an example's own text."""
        return [f"{TEMPLATE}.before_user1"] * self.chat + [INSTRUCTION] * bool(self.instruction)

    def instructed[Content: Text](self, spans: Mapping[str, Content]) -> dict[str, Content | str]:
        return {INSTRUCTION: f"{self.instruction}\n", **spans} if self.instruction else dict(spans)

    def floor(self, questions: Sequence[Question], view: str) -> float:
        """What guessing achieves on these questions. By default: always giving their most common answer."""
        return max(Counter(question.answer for question in questions).values()) / len(questions)

    def prompt(self, spans: Mapping[str, Text]) -> Prompt:
        whole = self.instructed(spans)
        # The turn stays open, so that the template's closing tokens are read, not written.
        return chat([{"role": "user", "content": whole}], end="open") if self.chat else whole

    def query(self, question: Question, candidates: Sequence[str]) -> Query:
        prefix = question.answer_prefix
        text: Prompt = f"{question.text}\n{prefix}" if prefix else question.text
        user_turn: dict[str, Text] = {"role": "user", "content": {"question": question.text}}
        if self.chat and self.question_in_reply:
            text = open_answer(f"{question.text}\n{prefix}" if prefix else question.text)
        elif self.chat and prefix:
            text = open_answer(prefix, [user_turn])
        elif self.chat:  # the template decides whether a reply starts with a space
            text, candidates = chat([user_turn]), [candidate.removeprefix(" ") for candidate in candidates]
        return Query(text, candidates, self.whole_word or _needs_word_end(question.answer, tuple(question.candidates)))

    def list_answers(self, examples: Sequence[Example]) -> Collection[str]:
        """Return the answers among which letter case may matter. By default they are those of `examples`."""
        questions = [question for example in examples for question in example.questions]
        return {answer for question in questions for answer in [*question.choices, question.donor_answer] if answer}

    def after_steps(self, example: Example, question: Question, states: Sequence[str]) -> Question:
        """The question as it follows the scratchpad's first lines, which hold `states`."""
        lines = "".join(step.text + state for step, state in zip(example.steps, states, strict=False))
        return replace(question, text=lines + question.text)

    def without_steps(self, example: Example, question: Question) -> Question:
        """The question with no state written before it."""
        return self.after_steps(example, question, ["\n"] * len(example.steps) * self.leads_are_given)

    def require_steps(self, user: str) -> None:
        if not self.has_steps:
            raise KvlabError(f"{user} needs a task with steps: q8, d8, transitions, boxes or code.")
        if self.chat:
            raise KvlabError(f"{user} writes its steps as plain text. Leave task.chat=false.")

    def emptied(self, example: Example) -> Mapping[str, Text]:
        """The example's spans with no content in its state."""
        raise KvlabError(f"{type(self).__name__} can't make a donor with no content. Leave out empty_donor.")

    def training_fingerprints(self) -> list[str]:
        """Stored with an adapter, where a later run's splits could otherwise overlap this one's."""
        return []

    def held_out(self, split: str, seen: Collection[str], with_fit: bool) -> tuple[list[Example], list[Example]]:
        """Examples to choose or fit on, and separate ones to report on. Only `split="test"` touches the test split."""
        if split == "test":
            return self.examples("val") if with_fit else [], self.examples("test")
        return split_in_halves(self.examples(split)) if with_fit else ([], self.examples(split))

    def num_examples(self, split: str) -> int:
        """How many examples a run on this split has to account for."""
        return len(self.examples(split))

    def donor_was_seen(self, example: Example, seen: Collection[str]) -> bool:
        return False

    def __str__(self) -> str:
        """Lightning's own would ask for every loader."""
        return f"{type(self).__name__}(seed={self.seed})"

    def train_dataloader(self) -> Batches:
        return Batches(len(self.lessons()), self.batch_size, self.seed)


def checked_sizes[Size: (int, int | None)](
    train: Size, val: Size, test: Size, may_be_all: bool = False
) -> dict[str, Size]:
    sizes = dict(zip(SPLITS, (train, val, test), strict=True))
    for split, size in sizes.items():
        if size is not None or not may_be_all:
            require_count(f"task.{split}_size", size, most=MAX_COUNT)
    return sizes


@lru_cache(maxsize=256)
def _needs_word_end(answer: str, candidates: tuple[str, ...]) -> bool:
    """Return False if the tokens of `answer` already identify it: in a closed set where none is a prefix of another."""
    ordered = sorted({answer, *candidates})
    return answer[-1:].isalnum() and (
        not candidates or any(long.startswith(short) for short, long in pairwise(ordered))
    )
