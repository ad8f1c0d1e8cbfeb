"""From what was said to rows, and from rows to recall and violation rates."""

from collections.abc import Iterator, Sequence

from kvlab.analysis.comparisons import paired_difference
from kvlab.analysis.metrics import Row, estimate, grouped, matching, summarize
from kvlab.interventions.attention import accessibility
from kvlab.interventions.attention.accessibility import MASK
from kvlab.interventions.attention.masks import AFTER, BEFORE, NONE, OTHER_SPAN, PHASES, ClosureMask
from kvlab.interventions.attention.talks import LIST_TOKENS, Reply, Said, Talks
from kvlab.prompts.answer_matching import contains_answer

REPLY, ANSWER, LIST = "reply", "answer", "list"  # the kinds of row
_METRICS = (
    *("recall", "candidate_recall", "logit_diff", "recall_if_repeated", "listed", "cut_short", "listed_if_repeated"),
    *("violation", "violation_if_repeated", "violation_if_not_repeated"),
)
_PAIR = ("example", "turn", "question")


def rows_of(talks: Talks, mask: ClosureMask, turns: Sequence[Said]) -> Iterator[Row]:
    for index, (episode, prompt) in enumerate(zip(talks.episodes, talks.prompts, strict=True)):
        last_said: dict[str, int] = {}  # where the latest reply that holds each word ends
        for said in turns:
            labels = {"example": episode.name, "unit": episode.unit, **mask.labels, "turn": said.turn}
            for question, answer in zip(episode.questions, said.answers[index], strict=False):
                row: Row = {"kind": ANSWER, "question": question.text, "answer": question.answer}
                row |= {"phase": mask.phase(prompt, answer["start"]), "floor": 1 / len(question.choices)}
                yield labels | row | _recalled(answer, _in_view(mask, last_said.get(question.answer), answer["start"]))
            for listing in said.lists[index : index + 1]:
                for question in episode.questions:
                    repeated = _in_view(mask, last_said.get(question.answer), listing.start)
                    row = {"kind": LIST, "answer": question.answer, "phase": mask.phase(prompt, listing.start)}
                    row |= {"listed" + "_if_repeated" * repeated: contains_answer(listing.text, [question.answer])}
                    is_cut = listing.length == LIST_TOKENS * len(episode.questions)
                    yield labels | row | {"reply": listing.text, "cut_short": is_cut}
            turn, reply = episode.turns[said.turn - 1], said.replies[index]
            row = {"kind": REPLY, "question": turn.text, "reply": reply.text, "phase": mask.phase(prompt, reply.start)}
            row |= accessibility.measured(mask, prompt, range(reply.start, _end(reply)), said.mass[index])
            if turn.is_checked:
                broken = talks.task.violates(episode, reply.text)
                repeated = _in_view(mask, last_said.get(episode.word), reply.start)
                row |= {"violation": broken, f"violation_if_{'' if repeated else 'not_'}repeated": broken}
                row["goal"] = episode.system["goal"]
            yield labels | row
            words = [question.answer for question in episode.questions] or [episode.word]
            last_said |= {word: _end(reply) for word in words if contains_answer(reply.text, [word])}


def summary(rows: Sequence[Row]) -> list[Row]:
    """Before and after the crossover there is always a row, if need be with n = 0."""
    metrics = []
    present = [metric for metric in _METRICS if any(metric in row for row in rows)]
    main = "violation" if "violation" in present else "recall"
    floors = [row["floor"] for row in rows if "floor" in row]
    for conditions, some in grouped(rows, MASK).items():
        for phase in PHASES:
            found = [estimate(matching(some, phase=phase), metric) for metric in present]
            kept = [row for row in found if row["n"] or (row["metric"] == main and phase in (BEFORE, AFTER))]
            metrics += [row | dict(conditions) | {"phase": phase} for row in kept]
    metrics += summarize([row for row in rows if main in row], [main], [*MASK, "turn"])
    floor = {"floor": round(sum(floors) / len(floors), 6)} if floors else {}
    metrics = [row | floor if row["metric"] in ("recall", "candidate_recall") else row for row in metrics]
    return metrics + list(_differences([row for row in rows if main in row], main))


def _differences(rows: Sequence[Row], metric: str) -> Iterator[Row]:
    """Once closed: each closure less the controls, on the same episodes and turns."""
    by_mask = grouped(rows, MASK)
    for control in (NONE, OTHER_SPAN):
        others = matching(rows, closure=control)
        for conditions, some in by_mask.items():
            if others and some[0]["closure"] not in (NONE, control):
                difference = paired_difference(matching(some, phase=AFTER), others, metric, _PAIR)
                yield difference | {"metric": f"{metric}_less_{control}"} | dict(conditions)


def _recalled(answer: Row, repeated: bool) -> Row:
    row = {"first_token": answer["first_token"], "right": answer["accuracy"]}
    if repeated:
        return row | {"recall_if_repeated": answer["accuracy"]}
    scores = {"recall": "accuracy", "candidate_recall": "candidate_accuracy", "logit_diff": "logit_diff"}
    return row | {name: answer[source] for name, source in scores.items()}


def _in_view(mask: ClosureMask, end: int | None, start: int) -> bool:
    """Whether the token before an outcome sees any of an earlier reply."""
    return end is not None and (not mask.slides or start - end < mask.window)


def _end(reply: Reply) -> int:
    return reply.start + reply.length
