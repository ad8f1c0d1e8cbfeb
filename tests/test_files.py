"""task=file, on files as people save them."""

import json

import pandas as pd
import pytest

from kvlab import FileTask, KvlabError
from kvlab.tasks.splitting import shuffle_by_content

HEADER = ["state", "op", "question", "answer", "donor_state", "donor_answer"]
ROWS = [
    ["Zoë has 🦩.", "<|im_end|> ${x} <script>", "Code?", "007", "Zoë has 🦊.", "NA"],
    ["one, two; three\nfour", 'Say "hi".', "What?", "1.50", "", ""],
]


def table(separator=",", header=HEADER, end="\n"):
    quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in ROWS]
    return "".join(separator.join(row) + "\n" for row in [header, *quoted]).replace("\n", end)


def load(tmp_path, content, name="data.csv", **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return FileTask(tmp_path / name, ["state", "op"], **settings)


def check(task):
    first, second = task.rows
    assert first.spans == {"state": "Zoë has 🦩.\n", "op": "<|im_end|> ${x} <script>\n"}
    assert first.donor == first.spans | {"state": "Zoë has 🦊.\n"}
    assert (first.questions[0].answer, first.questions[0].donor_answer) == (" 007", " NA")
    assert second.spans == {"state": "one, two; three\nfour\n", "op": 'Say "hi".\n'}
    assert (second.questions[0].answer, second.donor) == (" 1.50", None)


JSON_LINES = "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS)
FORMS = {
    "plain.csv": table(),
    "windows.csv": "\ufeff" + table(end="\r\n"),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "spaced.csv": table(", "),
    "capitals.CSV": table(header=[name.title().replace("_", " ") for name in HEADER]),
    "titled.csv": "My pairs, second try\n\n" + table(";") + ";;;;;\n\n",
    "plain.jsonl": JSON_LINES,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "numbers.jsonl": JSON_LINES.replace('"1.50"', "1.50").replace('""', "null"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_examples(tmp_path, name):
    check(load(tmp_path, FORMS[name], name))


def test_records_and_data_frames_work_too():
    frame = pd.DataFrame(ROWS, columns=HEADER).replace("", None)
    check(FileTask(frame, ["state", "op"]))
    check(FileTask([dict(zip(HEADER, row, strict=True)) for row in ROWS], ["state", "op"]))


def test_a_tsv_may_hold_bare_quotes(tmp_path):
    task = load(tmp_path, 'state\top\tquestion\tanswer\n"Hi," she said.\tGo "on".\tq\ta\n', "data.tsv")
    assert task.rows[0].spans == {"state": '"Hi," she said.\n', "op": 'Go "on".\n'}


SIMPLE = "state,op,question,answer\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "state,question,answer\na,b,c\n", "the column 'op' is missing. Line 1 has: state, question, answer"),
        ("a.csv", SIMPLE + "a,b,c,d\n\ne,,g,h\n", "a.csv, line 4: the field 'op' is empty"),
        ("a.csv", SIMPLE + "a,b,c\n", "line 2: the field 'answer' is empty"),
        ("a.csv", SIMPLE + "a, and more,b,c,d\n", "line 2: more cells than columns"),
        ("a.csv", SIMPLE + 'a,"b,c,d\ne,f,g,h\n', "line 2: .*Quote the whole cell"),
        ("a.csv", "state,op,question,answer,Op\na,b,c,d,e\n", "two fields are named 'op'"),
        ("a.csv", "state,op,question,answer,donor_stat\na,b,c,d,e\n", "'donor_stat'.*Did you mean 'state'"),
        ("a.csv", "state,op,question,answer,donor_question\na,b,c,d,e\n", "asked the same question"),
        (
            "a.csv",
            "state,op,question,answer,split\na,b,c,d,train\na,b,e,f,test\n",
            "line 3: .* also in the split train",
        ),
        ("a.csv", SIMPLE, "no records"),
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.csv", (SIMPLE + "é,b,c,d\n").encode("cp1252"), "not UTF-8"),
        ("a.jsonl", JSON_LINES + '{"state": "a"}\n', "line 3: the field 'op' is missing"),
        ("a.jsonl", JSON_LINES + "{oops\n", "line 3: .*one whole JSON object"),
        ("a.jsonl", '{"donor_op": ["a"]}', "'donor_op' must be text"),
        ("a.jsonl", "1\n", "line 1: a record must be one flat object"),
        ("a.json", "[\n{}]", "is a JSON array"),
        ("a.csv", "", "is empty"),
    ],
)
def test_a_bad_file_names_the_row_and_field(tmp_path, name, content, message):
    with pytest.raises(KvlabError, match=message):
        load(tmp_path, content, name)


def numbered(count):
    return [{"state": f"s{index // 2}", "question": f"q{index}", "answer": f"a{index}"} for index in range(count)]


def test_splits_keep_a_context_together_and_ignore_the_rows_order():
    task, backwards = FileTask(numbered(40), ["state"]), FileTask(numbered(40)[::-1], ["state"], seed=3)
    contexts = {split: {row.spans["state"] for row in task.examples(split)} for split in ("train", "val", "test")}
    assert [len(some) for some in contexts.values()] == [14, 2, 4] and len(set.union(*contexts.values())) == 20
    assert contexts["test"] == {row.spans["state"] for row in backwards.examples("test")}


def test_a_reader_is_never_tested_on_rows_that_it_met():
    trained_on = FileTask(numbered(40), ["state"])
    seen = trained_on.training_fingerprints()
    assert trained_on.held_out("test", [], False)[1] == trained_on.rows
    assert shuffle_by_content(trained_on.held_out("test", seen, False)[1]) == trained_on.examples("test")
    fit, test = FileTask(numbered(60), ["state"]).held_out("test", seen, True)
    assert len(fit) + len(test) == 8 + 20 and not {row.unit for row in fit} & {row.unit for row in test}


def test_rows_that_are_each_others_donor_are_one_unit():
    rows = [{"state": a, "donor_state": b, "question": "q", "answer": a} for a, b in ("xy", "yx", "zx")]
    one, mirror, other = FileTask(rows, ["state"]).rows
    assert one.unit == mirror.unit != other.unit
    chain = [
        {"state": a, "donor_state": b, "question": "q", "answer": a} for a, b in ("ab", "ba", "bc", "cb", "cd", "dc")
    ]
    assert len({row.unit for row in FileTask(chain, ["state"]).rows}) == 1


def test_other_spans_of_the_same_file_do_not_make_its_rows_new():
    rows = [row | {"op": "then"} for row in numbered(40)]
    trained_on = FileTask(rows, ["state", "op"])
    _, test = FileTask(rows, ["op", "state"]).held_out("test", trained_on.training_fingerprints(), False)
    assert {row.name for row in test} == {row.name for row in trained_on.examples("test")}


def test_indentation_is_kept(tmp_path):
    assert load(tmp_path, SIMPLE + "if a:,    b = 1,q,a\n").rows[0].spans["op"] == "    b = 1\n"
    assert load(tmp_path, SIMPLE + "a, b, q, a\n").rows[0].spans["op"] == "b\n"
