"""ToMi and GSM8K, from small files in their published formats."""

import json

import corpora
import pandas as pd
import pytest

from kvlab import Gsm8k, KvlabError, Recovery, Tomi
from kvlab.analysis.metrics import matching


def contents(task, split="test"):
    return [(example.spans, example.questions) for example in task.examples(split)]


def gsm8k(tmp_path, *records):
    path = tmp_path / "test.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return Gsm8k(path)


def test_a_story_is_cut_at_its_move_and_its_donor_starts_elsewhere(tmp_path):
    examples = Tomi(corpora.write_tomi(tmp_path)).examples("test")
    (example,) = [example for example in examples if example.name == "fb_all_test.txt, line 6"]
    assert example.spans == {
        "state": "Ada entered the shed.\nThe lime is in the red_jar.\nBen likes the shed\n",
        "op": "Ada moved the lime to the red_tin.\n",
        "after": "Ben entered the shed.\n",
    }
    other = example.questions[0].donor_answer
    assert other in (" red_sack", " red_case")
    assert example.donor == example.spans | {"state": example.spans["state"].replace(" red_jar", other)}
    assert sorted((question.role, question.answer, question.donor_answer) for question in example.questions) == [
        ("first_order", " red_tin", " red_tin"),
        ("memory", " red_jar", other),
        ("reality", " red_tin", " red_tin"),
        ("second_order", " red_jar", other),
    ]


def test_no_story_lies_in_two_splits_and_what_is_unusable_is_counted(tmp_path, lm):
    train = corpora.write_tomi(tmp_path) / "fb_all_train.txt"
    extras = [
        corpora.story("red_jar", "red_tin", "lime"),  # from the test file
        "1 Ada entered the shed.\n2 Where is Ada?\tshed\t1\n",
        "1 Ada entered the barn.\n2 Where is Ada?\t\t1\n",
    ]
    train.write_text(train.read_text() + "".join(extras))
    task = Tomi(tmp_path, val_size=None)
    units = [example.unit for split in ("train", "val", "test") for example in task.examples(split)]
    assert len(set(units)) == len(units) == 60 and len(task.examples("test")) == 12
    metrics = Recovery().run(lm, task).metrics
    assert {row["reason"]: row["value"] for row in matching(metrics, metric="left_out")} == {
        "train records that are also in a held-out split": 1,
        "train stories without exactly one move after a state": 1,
        "train questions with no answer": 1,
    }
    restricted = {row["role"]: row for row in matching(metrics, metric="accuracy", view="op_only")}
    assert restricted["reality"]["answer_in_view"] and restricted["memory"]["floor"] == 0.25


def test_a_reader_is_never_tested_on_a_story_that_it_met(tmp_path):
    met = Tomi(corpora.write_tomi(tmp_path), val_size=None).training_fingerprints()
    alone = Tomi(tmp_path / "fb_all_train.txt")
    assert alone.held_out("test", (), False)[1] and not alone.held_out("test", met, False)[1]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n1 ", "\n\n1 ").rstrip(),
        lambda text: text.replace("\t", "    ").replace(" think ", "\xa0think\xa0"),
        lambda text: text.replace("\t1\n", " \n"),
    ],
)
def test_tomi_saved_otherwise_gives_the_same_stories(resave, tmp_path):
    path = corpora.write_tomi(tmp_path) / "fb_all_test.txt"
    other = tmp_path / "TEST.TXT"
    other.write_bytes(resave(path.read_text()).encode())
    assert contents(Tomi(other)) == contents(Tomi(path))


def test_a_step_is_blanked_and_asked_for_the_numbers_that_it_reads(tmp_path):
    solution = [
        "A year has 12 months.",
        "She saves $1,200.50 * 12 = $<<1200.5*12=14406>>14,406.",
        "Half is 14406/2 = <<14406/2=7203>>7,203",
        "Three threes are <<3*3=9>>9.",
        "#### 7,203",
    ]
    task = gsm8k(tmp_path, {"question": "Ada saves $1,200.50 a month.", "answer": "\n".join(solution)})
    first, second = task.examples("test")
    assert first.spans == {
        "state": "Ada saves $1,200.50 a month.\nA year has 12 months.\n",
        "op": "She saves $_ * _ = $_.\n",
    }
    assert [(each.answer_prefix, each.answer) for each in first.questions] == [
        ("The first is", " 1,200.50"),
        ("The second is", " 12"),
    ]
    assert second.spans["state"].endswith("* 12 = $14,406.\n") and second.unit == first.unit
    assert [(each.answer, each.candidates) for each in second.questions] == [
        (" 14,406", (" 1,200.50", " 12", " 14,406"))
    ]
    assert task.unusable == {
        "test steps without exactly one note": 1,
        "test steps that read no number from the text before": 1,
    }


def test_unusable_problems_are_counted(tmp_path):
    good = corpora.problem(3, 4)
    task = gsm8k(tmp_path, good, good, {"question": "How many?", "answer": "#### -1"}, good | {"answer": ""})
    assert len(task.examples("test")) == 2 and task.unusable == {
        "test records that repeat a problem": 1,
        "test records with no calculation note": 1,
        "test records with an empty field": 1,
    }


def test_sizes_count_problems_and_the_hub_and_a_csv_give_what_the_files_do(tmp_path, monkeypatch):
    import datasets

    files = Gsm8k(corpora.write_gsm8k(tmp_path), train_size=5)
    tables = {split: pd.read_json(tmp_path / f"{split}.jsonl", lines=True) for split in ("train", "test")}
    hub = datasets.DatasetDict({split: datasets.Dataset.from_pandas(table) for split, table in tables.items()})
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub if name == ("openai/gsm8k", "main") else None)
    assert len(files.examples("train")) == 10 and contents(Gsm8k(train_size=5), "train") == contents(files, "train")
    tables["test"].rename(columns=str.title).to_csv(tmp_path / "gsm8k-test.csv", sep=";", index=False)
    assert contents(Gsm8k(tmp_path / "gsm8k-test.csv")) == contents(files)
    with pytest.raises(KvlabError, match="are both test files"):
        Gsm8k(tmp_path)


def test_bad_sources_name_their_cause(tmp_path, monkeypatch):
    def unreachable(*_):
        raise ConnectionError

    monkeypatch.setattr("datasets.load_dataset", unreachable)
    with pytest.raises(KvlabError, match=r"give task\.path a folder"):
        Gsm8k()
    with pytest.raises(KvlabError, match=r"no file such as train\.txt"):
        Tomi(tmp_path)
    with pytest.raises(KvlabError, match="no usable train records"):
        gsm8k(tmp_path, corpora.problem(3, 4)).examples("train")
    (tmp_path / "test.txt").write_text("1 Ada entered the shed.\n3 Ada left.\n")
    with pytest.raises(KvlabError, match=r"test\.txt, line 2: ToMi numbers"):
        Tomi(tmp_path)


def test_the_floor_allows_for_a_rule_that_goes_by_place(tmp_path):
    task = Gsm8k(corpora.write_gsm8k(tmp_path))
    last_steps = [example.questions[0] for example in task.examples("test")[1::2]]
    assert {question.candidates[-1] == question.answer for question in last_steps} == {True}
    assert (task.floor(last_steps, "op_only"), task.floor(last_steps, "blocked")) == (1, 1 / 6)
