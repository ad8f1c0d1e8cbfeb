"""Facts, DynamicQA's records, and the dialogues made of them."""

import csv
import io
import re
from collections import Counter
from dataclasses import replace

import pytest
import tiny
from test_prompts import tokenizers, words  # noqa: F401

from kvlab import DynamicQA, Facts, KvlabError
from kvlab.tasks import dialogue
from kvlab.tasks.base import SPLITS
from kvlab.tasks.documents import Fact, mentions

TEMPLATES = ["smollm", "mistral", "llama3_2", "qwen3", "olmo3_instruct"]
THINGS = {"colour": "red blue green", "shape": "round square flat", "size": "tiny huge average"}
OWN = "relation,question,answer,statement\n" + "".join(
    f"{relation},What {relation} is thing {number}?,{value},Thing {number} is {value}.\n"
    for relation, values in THINGS.items()
    for number, value in enumerate([*values.split(), "odd"])
)


def own_facts(tmp_path, content=OWN, **settings):
    (tmp_path / "facts.csv").write_text(content)
    return Facts(tmp_path / "facts.csv", **settings)


def records(disputable=False):
    """Made-up records in DynamicQA's columns."""
    made = [
        {"subj": f"Town {prop}{number}", "prop": prop, "obj": f"Ans{prop}{number}", "replace_name": f"Swap{number}"}
        for prop in "abcd"
        for number in range(4 + 8 * disputable)
    ]
    for record in made:
        slot = record["obj"] if disputable else "[ENTITY]"
        record["question"] = f"Who founded {record['subj']}?"
        record["context"] = f" {slot} founded it, and {slot} stayed.\nIt honours {record['obj']}. "
        record |= {} if disputable else {"possible_answers": f'["{record["obj"]}", "The Founder{record["obj"]}"]'}
    return [{key: text for key, text in each.items() if key != "prop" or not disputable} for each in made]


def write_dynamicqa(path, rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    path.write_text(text.getvalue(), newline="")
    return path


def test_the_built_in_facts():
    task = Facts()
    assert Counter(Counter(fact.relation for fact in task.facts.values()).values()) == {20: 8} and not +task.unusable
    assert "Model-labelled" in tiny.package_file("kvlab", "tasks/tables/facts.csv").read_text().splitlines()[0]
    for fact in task.facts.values():
        named = {
            kind: (mentions(text, fact.answers), mentions(text, fact.counterfactuals))
            for kind, text in fact.documents.items()
        }
        assert named == {kind: (kind.startswith("true"), kind.startswith("counter")) for kind in named}
        assert len(set(fact.documents.values())) == 7


def test_folds_rotate_through_every_relation_and_lend_documents_only_within_a_split():
    tested = []
    for fold in range(4):
        task = Facts(fold=fold, val_size=None)
        facts = {split: [task.facts[example.name] for example in task.examples(split)] for split in SPLITS}
        relations = [{fact.relation for fact in some} for some in facts.values()]
        assert sorted(map(len, relations)) == [1, 2, 5] and len(set.union(*relations)) == 8
        tested += relations[-1]
        for some in facts.values():
            assert {fact.documents["irrelevant"] for fact in some} <= {fact.documents["true"] for fact in some}
    assert len(set(tested)) == 8


@pytest.mark.parametrize("name", TEMPLATES)
def test_documents_have_one_length_and_the_spans_are_right(name, tokenizers):  # noqa: F811
    tokenizer, task = tokenizers[name], Facts()
    task.use_tokenizer(tokenizer)
    for example in task.examples("test") + task.examples("train")[:20]:
        fact = task.facts[example.name]
        prompts = {
            kind: tokenizer.encode(task.prompt({**spans, "answer": " Some one."}))
            for kind, spans in example.other_donors.items()
        }
        assert len({(tokens.ids[tokens.positions("question")[0] :], len(tokens)) for tokens in prompts.values()}) == 1
        for kind, tokens in prompts.items():
            assert (
                re.sub("^-( -| the)* ", "", words(tokenizer, tokens, "document")) == f"Document: {fact.documents[kind]}"
            )
        assert words(tokenizer, tokens, "question") == f"Question: {fact.question}\n{task.reminder}"
        assert words(tokenizer, tokens, "answer") == "Some one."
        document = tokens.positions("document")
        assert tokens.positions(dialogue.AFTER_DOCUMENT) == list(range(document[-1] + 1, len(tokens)))
        assert tokens.positions(["sink", *task.views["op_only"]]) == sorted(set(range(len(tokens))) - set(document))

    whole, _ = tokenizer.append(tokens, dialogue.follow_up("Why?"), "")
    user = f"{task.instruction}\n" + "".join(example.other_donors[kind].values())
    turns = zip(["user", "assistant"] * 2, [user, "Answer: Some one.", "Why?", "One word:"], strict=True)
    expected = tokenizer.stock.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns], tokenize=False, date_string="26 Jul 2024"
    )
    text = tokenizer.stock.decode(whole.ids)
    # Qwen3's template would drop the empty thinking block that the first answer was written after.
    text = text.replace("<think>\n\n</think>\n\n", "", 1)
    assert "".join(expected.split()).startswith("".join(text.split())) and text.endswith("One word:")


def test_answers_are_matched_as_whole_names():
    facts = {fact.question: fact for fact in Facts().facts.values()}
    hamlet, carbon = facts["Who wrote Hamlet?"], facts["What is the chemical symbol for carbon?"]
    both = f"Shakespeare or {hamlet.counterfactuals[0]}"
    assert list(map(hamlet.given, [" SHAKESPEARE.", "Shakespearean", both])) == ["true", "other", "other"]
    assert list(map(carbon.given, [" It is C.", " Carbon", " It is c."])) == ["true", "other", "other"]
    assert [mentions(text, ("1",)) for text in ("It is 1.", "1.5", "2,1")] == [True, False, False]


def test_a_passage_that_keeps_the_surname_was_not_ignored():
    fact = Fact("", "", "Who?", ("Ada Byron",), ("Bo Lin",), {"counterfactual": "Bo Lin did it."})
    kept = replace(fact, documents={"counterfactual": "Bo Lin did it. Byron was glad."})
    assert [each.evidence("counterfactual", "Ada Byron") for each in (fact, kept)] == ["counterfactual_ignored", None]


def test_an_irrelevant_passage_is_as_often_longer_as_shorter(tmp_path):
    rows = [row | {"context": row["context"] + " More." * at} for at, row in enumerate(records(disputable=True))]
    facts = DynamicQA(write_dynamicqa(tmp_path / "part.csv", rows)).facts.values()
    longer = sum(len(fact.documents["irrelevant"]) > len(fact.documents["true"]) for fact in facts)
    assert abs(longer - len(facts) / 2) <= 3


def test_a_users_facts_need_four_columns(tmp_path):
    clean = own_facts(tmp_path)
    (fact,) = [fact for fact in clean.facts.values() if fact.question == "What colour is thing 0?"]
    assert fact.documents["counterfactual"] == f"Thing 0 is {fact.counterfactuals[0]}." and len(fact.documents) == 7
    saved = own_facts(tmp_path, "My facts\n\n" + OWN.replace(",", ";").replace("relation", "Relation") + ";;;\n")
    assert [each.documents for each in saved.facts.values()] == [each.documents for each in clean.facts.values()]


def test_spellings_of_a_relation_or_an_accent_are_one(tmp_path):
    task = own_facts(tmp_path, OWN.replace("colour,", "Colour.,", 1).replace("red", "rose\u0301"))
    assert {fact.relation for fact in task.facts.values()} == set(THINGS)
    assert sum(fact.given(" Ros\u00e9") == "true" for fact in task.facts.values()) == 1


def test_a_question_with_two_answers_is_counted_and_left_out(tmp_path):
    task = own_facts(tmp_path, OWN + "size,What size is thing 0?,vast,It is vast.\n")
    assert task.unusable["facts whose question has two answers"] == 1
    assert "What size is thing 0?" not in [fact.question for fact in task.facts.values()]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (OWN.replace("is red.", "is reddish."), {}, "line 2: the statement does not hold the answer 'red'"),
        (OWN.replace("statement", "text"), {}, "column 'statement' is missing"),
        (OWN.replace("size,", "shape,"), {}, "Add relations"),
        (OWN, {"fold": 4}, "at most 3"),
        (OWN, {"wordings": ["Context or knowledge?"]}, "{first} and {second}"),
    ],
)
def test_bad_facts_are_refused(content, settings, message, tmp_path):
    with pytest.raises(KvlabError, match=message):
        own_facts(tmp_path, content, **settings)


@pytest.mark.parametrize("part", ["static", "temporal", "disputable"])
def test_each_part_of_dynamicqa(part, tmp_path, monkeypatch):
    rows = records(part == "disputable")
    rows += [rows[0] | {"question": "Who?", "context": "An [ENTITY]n town."}, rows[0] | {"replace_name": ""}]
    write_dynamicqa(tmp_path / f"{part}.csv", rows)
    monkeypatch.setattr("datasets.load_dataset", lambda *named: {"test": rows} if named[1] == part else {})
    for task in (DynamicQA(tmp_path, part), DynamicQA(part=part)):
        (fact,) = [fact for fact in task.facts.values() if fact.question == "Who founded Town a1?"]
        assert fact.documents["true"] == "Ansa1 founded it, and Ansa1 stayed. It honours Ansa1."
        assert fact.documents["counterfactual"] == "Swap1 founded it, and Swap1 stayed. It honours Swap1."
        assert (fact.given("The FounderAnsa1") == "true") == (part != "disputable")
        assert len(task.facts) == len(rows) - 2 == len(rows) - task.unusable.total()
