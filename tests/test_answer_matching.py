"""Whether a reply gives an answer: in text, in scores, and in the floors beside them."""

import json
from random import Random

import pandas as pd
import pytest
import tiny
import torch
from corpora import write_tomi
from prompts import MINE, TEXT
from scripted import INPUTS, load_scripted_model
from stock import close

import kvlab
from kvlab import Query
from kvlab.analysis.metrics import matching
from kvlab.engine import branching, variant_attention
from kvlab.tasks.documents import OTHER, TRUE, Fact

REPLIES = [
    ("12", "12,500", False),
    ("9", "9:45", False),
    ("3", "3.5", False),
    ("1", "1/2", False),
    ("1", "10", False),
    ("Eva", "Eva-Lou", False),
    ("red", "red_tin", False),
    ("3", "3.", True),
    ("3", "3.\n4", True),
    ("12", "12,\nyes", True),
    ("Eva", "Eva's", True),
    ("no", "No.", True),
    ("No", "no", True),
    ("red", "RED", True),
    ("israel.", "Israel", True),
    ("Zo\u00eb", "Zoe\u0308", True),
    ("巴黎", "巴黎是", True),
    ("f(x)", "f(x,y)", False),
]


def load_replying_model(directory, reply):
    """It continues any question that ends in "=" with `reply`, in which no token may repeat."""
    lm = load_scripted_model(directory, tiny.small_tokenizer()(f"= {reply}").input_ids)
    assert lm.generate(lm.write({"question": "="}))[0].startswith(f" {reply}")
    return lm


def get_accuracy(lm, task, **conditions):
    (row,) = matching(kvlab.Recovery(views=["open"]).run(lm, task).metrics, metric="accuracy", **conditions)
    return row


@pytest.mark.parametrize(("answer", "reply", "expected"), REPLIES)
def test_file_task_and_fact_credit_the_same_replies(answer, reply, expected, folder_of):
    task = kvlab.FileTask([{"fact": "A fact.", "question": "Answer=", "answer": answer}], ["fact"])
    assert get_accuracy(load_replying_model(folder_of("llama"), reply), task)["value"] == expected
    assert Fact("", "", "", (answer,), ("other",), {}).given(f" {reply}") == (TRUE if expected else OTHER)


def test_case_counts_where_the_answers_differ_only_by_case(folder_of):
    rows = [{"fact": f"Fact {answer}.", "question": "Answer=", "answer": answer} for answer in ("Co", "CO", "Fe")]
    task, lm = kvlab.FileTask(rows, ["fact"], max_candidates=2), load_replying_model(folder_of("llama"), "CO")
    examples = kvlab.Recovery(views=["open"]).run(lm, task).examples
    assert dict(zip(examples.answer, examples.accuracy, strict=True)) == {" Co": False, " CO": True, " Fe": False}


def test_base_model_gets_no_credit_for_a_longer_number_on_code(folder_of):
    task = kvlab.Code(test_size=16, formats={"question": "{name}="})
    examples = kvlab.Recovery(views=["open"]).run(load_replying_model(folder_of("llama"), "12"), task).examples
    assert (examples.answer == " 1").any()
    assert not examples.accuracy.any()


def test_short_capitalized_answer_keeps_its_case_inside_a_sentence():
    fact = Fact("", "", "", ("US",), ("other",), {})
    assert [fact.given(reply) for reply in (" the US", " us.", " Let us see")] == [TRUE, TRUE, OTHER]


@pytest.mark.parametrize(
    ("name", "answer", "reply"), [("facts-chinese.csv", "巴黎", "是巴黎。"), ("facts-short-answer.csv", "red", " Red.")]
)
def test_facts_accept_chinese_and_short_answers(name, answer, reply):
    (fact,) = [fact for fact in kvlab.Facts(INPUTS / name).facts.values() if fact.answers[0] == answer]
    assert fact.given(reply) == TRUE
    assert answer not in fact.documents["counterfactual"]


def test_greedy_scores_equal_matching_the_generated_text(lm):
    from kvlab.prompts.answer_matching import match_reply

    cache = lm.write(MINE)
    variants = [cache, cache.ablate("op"), cache.under(kvlab.hide("state"))]
    replies = [lm.generate(variant, TEXT, max_new_tokens=24) for variant in variants]
    verdicts = set()
    for length in range(1, 9):
        for source in replies:
            answers = [f" {reply.swapcase().strip()[:length].split('\ufffd')[0]}".rstrip() or " x" for reply in source]
            queries = [[Query(TEXT, [answer], whole_word=True)] for answer in answers]
            for scores, texts in zip(lm.score_many(variants, queries), replies, strict=True):
                expected = list(map(match_reply, texts, answers))
                assert scores.greedy[:, 0].tolist() == expected
                verdicts |= set(expected)
    assert verdicts == {True, False}


def test_many_candidates_run_with_bounded_masks(lm, stock, monkeypatch):
    random, mask_sizes, to_additive_mask = Random(0), [], variant_attention.to_additive_mask
    candidates = ["".join(random.choices([" key", " hat", " cup", " map", " pen"], k=5)) for _ in range(300)]
    cache = lm.write(MINE)
    variants, queries = [cache, cache.ablate("op")], [[Query(TEXT, candidates)], [Query(TEXT, candidates[:3])]]
    variants = [variant[[0, 1]] for variant in variants]
    expected = [scores.logprobs for scores in lm.score_many(variants, queries)]

    def record_mask(visible, dtype):
        mask_sizes.append(visible.shape[-2])
        return to_additive_mask(visible, dtype)

    monkeypatch.setattr(variant_attention, "to_additive_mask", record_mask)
    monkeypatch.setattr(branching, "_MAX_TREE_NODES", 32, raising=False)
    for scores, logprobs in zip(lm.score_many(variants, queries), expected, strict=True):
        close(scores.logprobs, logprobs)
    assert max(mask_sizes) < 100
    ids = cache.input_ids[0] + stock.ids(TEXT + candidates[-1])
    close(expected[0][0, -1], stock.plain(ids).log_softmax(-1)[range(-6, -1), ids[-5:]].sum())


def test_tomi_floor_is_at_least_the_accuracy_of_copying_the_destination(tmp_path):
    task = kvlab.Tomi(write_tomi(tmp_path))
    for role in ("reality", "first_order", "second_order", "memory"):
        asked = [(example, question) for example in task.examples("test") for question in example.questions]
        asked = [(example, question) for example, question in asked if question.role == role]
        copied = sum(question.answer in example.spans["op"] for example, question in asked) / len(asked)
        assert task.floor([question for _, question in asked], "op_only") >= copied


@pytest.mark.parametrize("name", ["boxes", "code", "tomi", "file", "retention"])
def test_no_copying_rule_clearly_beats_a_reported_floor(name, lm, tmp_path):
    task = {
        "boxes": lambda: kvlab.Boxes(test_size=64, operations=["set"]),
        "code": lambda: kvlab.Code(test_size=64),
        "tomi": lambda: kvlab.Tomi(write_tomi(tmp_path)),
        "file": lambda: kvlab.FileTask(INPUTS / "donor-ring.csv", ["fact"]),
        "retention": lambda: kvlab.Retention(test_size=8, reply_tokens=1, reader_turns=1),
    }[name]()
    examples = pd.DataFrame([{"answer_in_view": False, **row} for row in kvlab.Recovery().run(lm, task).rows])
    by_name = {example.name: example for example in task.held_out("test", [], False)[1]}
    for index, row in examples.iterrows():
        example, spans = by_name[row.example], task.views[row["view"]]
        (question,) = [question for question in example.questions if question.text == row.question]
        cache_text = lm.blueprint.tokenizer.encode(task.prompt(example.spans))
        positions = range(len(cache_text)) if spans is None else cache_text.positions(spans)
        text = lm.tokenizer.decode([cache_text.ids[position] for position in positions])
        last = max(question.choices, key=text.rfind)
        examples.loc[index, "copies"] = last in text and last == question.answer
    for _, group in examples.groupby(["view", "role", "answer_in_view"]):
        assert group.copies.mean() <= group.floor.mean() + 1 / len(group) ** 0.5, group.iloc[0]


def test_float16_overflow_stops_every_kind_of_call(folder_of, tmp_path):
    lm = kvlab.load(folder_of("llama"), dtype="float16", device="cpu")
    lm.model.model.layers[1].mlp.down_proj.weight.fill_(torch.finfo(torch.float16).max)
    cache, turns = lm.write(MINE), json.loads((INPUTS / "anthropic-system.jsonl").read_text())
    calls = [
        lambda: lm.score(cache, TEXT, [" key"]),
        lambda: lm.read(cache, TEXT),
        lambda: lm.generate(cache, TEXT),
        lambda: kvlab.Recovery().run(lm, kvlab.Boxes(test_size=2)),
        lambda: kvlab.Steer().run(lm, kvlab.Boxes(val_size=2, test_size=2)),
        lambda: kvlab.Gar().run(lm, kvlab.Transcripts([turns | {"system": "Be brief."}])),
    ]
    for call in calls:
        with pytest.raises(kvlab.KvlabError, match=r"NaN or infinity in float16.*bfloat16"):
            call()
