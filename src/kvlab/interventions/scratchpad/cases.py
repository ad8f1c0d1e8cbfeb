"""Where to edit a walk, from which donor, and what each account of the model then predicts."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from kvlab.engine.trees import Query, grow_tree
from kvlab.interventions.trial import Item, Trial
from kvlab.prompts.tokens import Tokens
from kvlab.tasks.examples import Example, Question
from kvlab.tasks.system import State, Walk
from kvlab.tasks.transitions import Transitions

PHASE, CELL = "phase", "current.cell[-1]"
SAME_MOVE, MOVE_SWAP, CONFLICT = "same_move", "move_swap", "conflict"
_DRAWS = 2000  # in search of a donor


@dataclass(frozen=True)
class Case(Item):
    """The prompt ends just before a phase token. That token and the next line are read."""

    test: str
    walk: Walk
    step: int
    edited: State  # the donor's state: the same cell, another phase
    origin: Tokens  # the edit is the donor's residual less this one's
    candidates: tuple[State, ...]  # the rule's next state for the edited state, then for the unedited one, then others
    rival: str | None  # the next phase under the other move

    @property
    def own(self) -> State:
        return self.walk.states[self.step]

    @property
    def retyped(self) -> Query:
        return _query(self.edited, self.questions[0])


class Cases:
    """Makes the cases of an example. Every walk in them comes from the example's own split."""

    def __init__(self, trial: Trial, seed: int) -> None:
        assert isinstance(trial.task, Transitions)
        self.task, self.system = trial.task, trial.task.system
        self.tokenizer, self.seed = trial.blueprint.tokenizer, seed

    def any_step(self, example: Example, test: str) -> Case | None:
        """The test at a random step among those where it tells the accounts apart."""
        walk = self.task.walks[example.name]
        steps = Random(f"{self.seed} {example.name} {test}").sample(range(1, len(walk.moves)), len(walk.moves) - 1)
        return next(filter(None, (self.at(example, walk, step, test) for step in steps)), None)

    def at(self, example: Example, walk: Walk, step: int, test: str) -> Case | None:
        random = Random(f"{self.seed} {example.name} {test} {step}")
        own, move = walk.states[step], walk.moves[step]
        others = [other for other in self.system.moves if other != move]
        choices = [
            (edited, other)
            for edited in self.system.in_cells(own)[1:]
            for other in ([move] if test == SAME_MOVE else others)
        ]
        for edited, other in random.sample(choices, len(choices)):
            recipient = self._with_move(walk, step, other) if test == MOVE_SWAP else walk
            donors_move = other if test == CONFLICT else move
            target, unedited = (self.system.after(state, recipient.moves[step]) for state in (edited, own))
            rival = None if test == SAME_MOVE else self.system.after(edited, donors_move).phase
            if target == unedited or target.phase == rival or recipient.split != walk.split:
                continue
            if donor := next(self._donors(walk, step, edited, donors_move, random), None):
                return self._case(example, test, recipient, walk, donor, step, (target, unedited), rival)
        return None

    def _donors(self, walk: Walk, step: int, state: State, move: str, random: Random) -> Iterator[Walk]:
        """Walks with this state and next move. The same moves from another first phase are the closest match."""
        twins = [self.system.walk(start, walk.moves) for start in self.system.in_cells(walk.states[0])]
        drawn = (self.task.draw(random) for _ in range(_DRAWS))
        for some in (twins, drawn):
            for donor in some:
                if donor.states[step] == state and donor.moves[step] == move and donor.split == walk.split:
                    yield donor

    def _with_move(self, walk: Walk, step: int, move: str) -> Walk:
        return self.system.walk(walk.states[0], [*walk.moves[:step], move, *walk.moves[step + 1 :]])

    def _case(
        self,
        example: Example,
        test: str,
        recipient: Walk,
        origin: Walk,
        donor: Walk,
        step: int,
        predicted: tuple[State, State],
        rival: str | None,
    ) -> Case:
        states = tuple(self.system.in_cells(*predicted))
        spelled = tuple(f" {state}" for state in states)
        question = Question(self.task.lead(recipient, step + 1), spelled[1], test, spelled, spelled[0])
        prompt, query = self._before_phase(example, recipient, step), _query(recipient.states[step], question)
        grow_tree(self.tokenizer, prompt, [query])
        given, own = (self._through_phase(example, walk, step) for walk in (donor, origin))
        edited = donor.states[step]
        return Case(
            example, (question,), (query,), prompt, given, {}, test, recipient, step, edited, own, states, rival
        )

    def _before_phase(self, example: Example, walk: Walk, step: int) -> Tokens:
        return self.tokenizer.encode(self.task.prompt(self.task.before_phase(walk, step)), example.name)

    def _through_phase(self, example: Example, walk: Walk, step: int) -> Tokens:
        phase = walk.states[step].phase
        tokens, _ = self.tokenizer.append(self._before_phase(example, walk, step), phase_line(phase), "")
        if (count := len(tokens.positions(PHASE))) != 1:
            tokens.fail(f"The phase {phase!r} takes {count} tokens, and an edit needs one. Name the phases 0, 1, 2...")
        return tokens


def phase_line(phase: str, lead: str = "") -> dict[str, str]:
    return {PHASE: phase, "next": f"\n{lead}"}


def _query(state: State, question: Question) -> Query:
    return Query(phase_line(state.phase, question.text), question.candidates)
