"""Values that pandas, datasets and chat APIs store in their own ways, and the limits on input."""

import json
from unicodedata import normalize

import datasets
import pandas as pd
import pytest
import tiny
from corpora import problem
from scripted import INPUTS
from tokenizers import normalizers

import kvlab
from kvlab import FileTask, KvlabError, Transcripts


def list_rows(task):
    return [(row.spans, row.questions, row.donor) for row in task.rows]


@pytest.mark.parametrize("form", ["frame", "dicts", "dataset", "nullable", "jsonl", "saved_again"])
def test_missing_values_and_integers_survive_pandas(form, tmp_path):
    path = INPUTS / "dataframe-nan.csv"
    frame = pd.read_csv(path)
    frame.to_csv(tmp_path / "again.csv", index=False)
    source = {
        "frame": frame,
        "dicts": frame.to_dict("records"),
        "dataset": datasets.Dataset.from_pandas(frame),
        "nullable": frame.convert_dtypes(),
        "jsonl": INPUTS / "nan-donor.jsonl",
        "saved_again": tmp_path / "again.csv",
    }[form]
    rows = list_rows(FileTask(source, ["fact", "move"]))
    assert rows == list_rows(FileTask(path, ["fact", "move"]))
    assert [questions[0].donor_answer for _, questions, _ in rows] == [" 7", " 4", None]


def test_float_with_a_lost_spelling_is_refused():
    frame = pd.DataFrame({"fact": ["a", "b"], "question": "q", "answer": [3.0, 3.5]})
    with pytest.raises(KvlabError, match=r"Record 1: .*'answer'.* 3 or 3\.0.*dtype=str"):
        FileTask(frame, ["fact"])


def test_class_label_becomes_its_name():
    dataset = datasets.Dataset.from_dict({"fact": ["a", "b"], "question": ["q", "q"], "answer": [1, 0]})
    dataset = dataset.cast_column("answer", datasets.ClassLabel(names=["no", "yes"]))
    assert [row.questions[0].answer for row in FileTask(dataset, ["fact"]).rows] == [" yes", " no"]


def test_tsv_with_unbalanced_quotes_is_ambiguous():
    with pytest.raises(KvlabError, match=r"line 2: .*runs to line 4"):
        FileTask(INPUTS / "unbalanced-quotes.tsv", ["fact", "move"])


def test_top_level_system_equals_a_system_turn():
    separate, inline = (Transcripts(INPUTS / f"anthropic-system{suffix}.jsonl") for suffix in ("", "-inline"))
    assert separate.transcripts[0].messages == inline.transcripts[0].messages


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (INPUTS / "image-part-none.jsonl", "message 2: .*'image'"),
        (INPUTS / "function-call.jsonl", "message 3: 'function_call'"),
        ([{"tools": [{"name": "f"}], "messages": [{"role": "user", "content": "Hi"}]}], "'tools'"),
        ([{"messages": [{"role": "assistant", "content": None, "refusal": "No."}]}], "'refusal'"),
    ],
)
def test_unreadable_transcript_is_refused_by_name(source, message):
    with pytest.raises(KvlabError, match=message):
        Transcripts(source)


@pytest.mark.parametrize("name", ["test (1).jsonl", "test-00000-of-00001.jsonl", "gsm8kTest.jsonl", "test/data.jsonl"])
def test_copy_of_a_test_file_is_not_training_data(name, tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / name).write_text("".join(json.dumps(problem(count, 44)) + "\n" for count in range(3, 43)))
    task = kvlab.Gsm8k(tmp_path / name)
    assert len({example.unit for example in task.examples("test")}) == 40
    with pytest.raises(KvlabError, match="no usable train"):
        task.examples("train")


def test_decomposed_goal_is_found_under_an_nfc_tokenizer(tmp_path):
    tokenizer = tiny.small_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    lm, tables = kvlab.load(tiny.save_model(tmp_path, "llama", tokenizer), dtype="float32"), []
    for form in ("NFC", "NFD"):
        goal = normalize(form, "Zo\u00eb's caf\u00e9")
        turns = [{"role": "user", "content": f"Go to {goal} now."}, {"role": "assistant", "content": "Fine."}]
        tables.append(kvlab.Gar().run(lm, Transcripts([{"goal": goal, "messages": turns}])).metrics)
    assert tables[0] == tables[1]


@pytest.mark.parametrize(
    ("name", "build_text", "message"),
    [
        ("cell.csv", lambda: "fact,question,answer\n" + "a " * 5_000_001 + ",q,a\n", "limit is 10,000,000"),
        ("wide.csv", lambda: "fact,question,answer," + ",".join(map(str, range(50_000))), "limit of 10,000 columns"),
        ("wide.jsonl", lambda: json.dumps(dict.fromkeys(range(50_000), "")), "50,000 columns"),
        ("deep.jsonl", lambda: '{"a":' + "[" * 10**6 + "]" * 10**6 + "}", "nested too deeply"),
    ],
)
def test_file_past_a_limit_is_refused(name, build_text, message, tmp_path):
    (tmp_path / name).write_text(build_text())
    with pytest.raises(KvlabError, match=message):
        FileTask(tmp_path / name, ["fact"])


def test_deep_yaml_table_is_refused(tmp_path):
    (tmp_path / "table.yaml").write_text("A|0: " + "{a: " * 2000 + "}" * 2000)
    with pytest.raises(KvlabError, match="nested too deeply"):
        kvlab.Transitions(path=tmp_path / "table.yaml")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: kvlab.Boxes(test_size=10**9), "task.test_size is 1000000000, but the limit is 1,000,000"),
        (lambda lm: kvlab.Transitions("q8", num_moves=10**9), "limit is 2,000"),
        (lambda lm: kvlab.Boxes(seed=2**64), "limit is 4,294,967,295"),
        (lambda lm: kvlab.Steer(seed=2**64), "limit is 4,294,967,295"),
        (lambda lm: lm.write({"a": "key " * 10**6}), "4,000,000 characters"),
        (lambda lm: kvlab.Steer(strengths=[float("nan")]).run(lm, kvlab.Boxes(test_size=2)), "strengths is a list"),
        (lambda lm: lm.blueprint.architecture.layers(f"0-{10**30}"), "layer 4 is out of range"),
    ],
)
def test_setting_past_a_limit_is_refused(call, message, lm):
    with pytest.raises(KvlabError, match=message):
        call(lm)
