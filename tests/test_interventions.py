"""Each intervention's numbers, against stock transformers and planted answers."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from stock import close
from tiny import HEAD_DIM, HEADS, KV_HEADS, LAYERS

import kvlab
from kvlab import Boxes, FileTask, Knockout, KvlabError, Locate, Recovery, Steer, Transplant
from kvlab.analysis.metrics import matching
from kvlab.engine.adapter import AdapterSpec
from kvlab.engine.store import Store
from kvlab.reporting.tables import print_tables, with_interval

ALL = [Recovery(), Transplant(), Knockout(sweep="heads"), Knockout(sweep="layers"), Steer(), Locate(screen=6)]


def boxes(**settings):
    return Boxes(**{"val_size": 6, "test_size": 5} | settings)


def written(lm, stock, spans):
    tokens = lm.blueprint.tokenizer.encode(spans)
    return tokens.spans, stock.run(list(tokens.ids)).past


def logprobs(stock, past, question, blocked=None):
    every = stock.run(stock.ids(question.text), past, blocked).logits[-1].log_softmax(-1)
    return lambda answer: float(every[stock.ids(answer)])


def lead(stock, past, question, blocked=None):
    of = logprobs(stock, past, question, blocked)
    return of(question.donor_answer) - of(question.answer)


def asked(task, split="test"):
    return [
        (example, each) for example in task.examples(split) for each in example.questions if each.role != "untouched"
    ]


def row_of(result, example, question, **conditions):
    (row,) = matching(result.rows, example=example.name, question=question.text, **conditions)
    return row


def test_recovery_scores_each_view_as_stock_does(lm, stock):
    task = boxes(instruction="Box and Box")
    result = Recovery().run(lm, task)
    for example, question in asked(task)[:4]:
        at, past = written(lm, stock, task.prompt(example.spans))
        for view, hidden in {"open": [], "op_only": at["state"], "blocked": at["state"] + at["op"]}.items():
            of = logprobs(stock, past, question, lambda layer, head, i, j, hidden=hidden: j in hidden)
            margin = of(question.answer) - max(of(each) for each in question.candidates if each != question.answer)
            row = row_of(result, example, question, view=view)
            assert row["logit_diff"] == pytest.approx(margin, abs=1e-4) and row["candidate_accuracy"] == (margin > 0)
    floors = {
        row["view"]: (row["floor"], row["n"], row["units"])
        for row in matching(result.metrics, metric="accuracy", role="read_written")
    }
    assert floors == {"open": (0.333333, 10, 5), "op_only": (0.333333, 10, 5), "blocked": (0.0625, 10, 5)}


def test_planted_answers_give_full_accuracy_and_full_donor_following(answering):
    lm, stock = answering

    def greedy(spans, question):
        return stock.tokenizer.decode(
            stock.run(stock.ids(question.text), written(lm, stock, spans)[1]).logits[-1].argmax()
        )

    class Planted(Boxes):
        def make_examples(self, split):
            for example in super().make_examples(split):
                question = example.questions[0]
                own, theirs = greedy(example.spans, question), greedy(example.donor, question)
                if own != theirs:
                    yield replace(example, questions=(replace(question, answer=own, donor_answer=theirs, role="read"),))

        def examples(self, split):
            return planted

    planted = list(Planted(test_size=12).make_examples("test"))
    assert len(planted) >= 2
    assert matching(Recovery().run(lm, Planted()).metrics, metric="accuracy", view="open")[0]["value"] == 1
    metrics = Transplant(span=["state", "op"]).run(lm, Planted()).metrics
    following = {row["edit"]: row["value"] for row in matching(metrics, metric="donor_following")}
    assert (following["transplant"], following["self"], following["none"]) == (1, 0, 0)


def test_a_transplants_effect_and_its_paired_controls(lm, stock):
    task = boxes()
    result = Transplant(view="op_only", layers="1-2").run(lm, task)
    for example, question in asked(task):
        (at, past), (_, theirs) = written(lm, stock, example.spans), written(lm, stock, example.donor)

        def hide(layer, head, i, j, at=at):
            return j in at["state"]

        expected = lead(stock, [past[0], theirs[1], theirs[2], past[3]], question, hide) - lead(
            stock, past, question, hide
        )
        assert row_of(result, example, question, edit="transplant")["effect"] == pytest.approx(expected, abs=1e-4)
        assert row_of(result, example, question, edit="self")["effect"] == pytest.approx(0, abs=1e-5)
        for control in ("unrelated", "random"):
            row = row_of(result, example, question, edit=control)
            assert abs(row["effect"]) > 1e-4 and abs(row["effect"] - expected) > 1e-4
            assert row["effect_less_control"] == pytest.approx(expected - row["effect"], abs=1e-4)


@pytest.mark.parametrize("to", [None, "op"])
def test_a_knockouts_effect_by_head(lm, stock, to):
    task = boxes(test_size=2)
    result = Knockout(span="state.line1", to=to, sweep="heads", layers=[0, 2]).run(lm, task)
    assert len(matching(result.metrics, metric="effect", edit="other_tokens")) == 1 + 2 * HEADS
    for example, question in asked(task):
        at, past = written(lm, stock, example.spans)

        def cut(layer, head, i, j, at=at):
            return (layer, head) == (2, 1) and j in at["state.line1"] and (to is None or i in at[to])

        ids = list(lm.blueprint.tokenizer.encode(example.spans).ids)
        after = (
            logprobs(stock, past, question, cut)
            if to is None
            else logprobs(stock, stock.run(ids, blocked=cut).past, question)
        )
        expected = after(question.answer) - logprobs(stock, past, question)(question.answer)
        assert row_of(result, example, question, edit="knockout", layer=2, head=1)["effect"] == pytest.approx(
            expected, abs=1e-4
        )


def test_steering_adds_the_mean_difference_of_the_other_split(lm, stock):
    task = boxes()
    result = Steer(span="state", strengths=[3], layers=2).run(lm, task)
    direction = torch.zeros(KV_HEADS, HEAD_DIM)
    for example in task.examples("val"):
        (at, own), (_, theirs) = written(lm, stock, example.spans), written(lm, stock, example.donor)
        direction += (theirs[2][1] - own[2][1])[:, at["state"]].mean(1) / 6
    for example, question in asked(task):
        at, past = written(lm, stock, example.spans)
        before = lead(stock, past, question)
        past[2][1][:, at["state"]] += 3 * direction[:, None]
        assert row_of(result, example, question, edit="steer")["effect"] == pytest.approx(
            lead(stock, past, question) - before, abs=1e-4
        )


def test_locate_maps_the_fit_split_exactly_and_its_screen_only_chooses_cells(lm, stock):
    task = boxes()
    full, screened = Locate(span="state.line1").run(lm, task), Locate(span="state.line1", screen=3).run(lm, task)
    expected = 0
    for example, question in asked(task, "val"):
        (at, past), (_, theirs) = written(lm, stock, example.spans), written(lm, stock, example.donor)
        expected -= lead(stock, past, question) / 12
        for part in (0, 1):
            past[1][part][:, at["state.line1"][4]] = theirs[1][part][:, at["state.line1"][4]]
        expected += lead(stock, past, question) / 12

    def cells(result, metric):
        return {
            (row["token"], row["layer"]): row["value"] for row in matching(result.metrics, metric=metric, split="fit")
        }

    exact, guessed, measured = cells(full, "effect"), cells(screened, "gradient_estimate"), cells(screened, "effect")
    assert len(exact) == len(guessed) == 7 * LAYERS and exact[4, 1] == pytest.approx(expected, abs=1e-4)
    assert set(measured) == set(sorted(guessed, key=lambda cell: -abs(guessed[cell]))[:3])
    assert measured == pytest.approx({cell: exact[cell] for cell in measured}, abs=1e-4)
    assert {row["example"].split()[0] for row in full.rows if "site" in row} == {"test"}
    assert {row["example"].split()[0] for row in full.rows if "token" in row} == {"val"}


def test_locate_finds_a_planted_site(lm, stock):
    """The donor differs in one token, and only layer 0 of that token is offered beside layers where nothing differs."""
    random, words = Random(0), [f" {word}" for word in Boxes.VOCABULARY]
    mine = [{"op": "".join(random.sample(words, 3)) + " and"} for _ in range(12)]
    donors = [{"op": prompt["op"].removesuffix(" and") + " of"} for prompt in mine]
    cache = lm.write(mine)
    gain = lm.score(cache.transplant(lm.write(donors), "op", layers=0), " the", words) - lm.score(cache, " the", words)

    class Planted(kvlab.Task):
        def make_examples(self, split):
            questions = [kvlab.Question(" the", words[row.argmin()], donor_answer=words[row.argmax()]) for row in gain]
            examples = [
                kvlab.Example(str(index), mine[index], (each,), donors[index]) for index, each in enumerate(questions)
            ]
            return examples[split == "val" :: 2]

    result = Locate(layers=[0]).run(lm, Planted())
    (site,) = matching(result.metrics, metric="share_kept")
    assert (site["tokens"], site["layers"], site["text"]) == ("3", "0", " and")
    close(torch.tensor(site["value"]), torch.tensor(1.0))
    assert "token 3 of the span" in result.findings[0] and "confirms" in result.findings[0]
    assert "cells, are: ' and' (token 3) in layer 0, " in result.findings[0]
    assert (
        matching(Locate(layers=[0], screen=1).run(lm, Planted()).metrics, metric="gradient_estimate", token=3)[0][
            "value"
        ]
        > 0
    )
    assert "No site is named" in Locate(layers=[0], limit=1).run(lm, Planted()).findings[0]
    with pytest.raises(KvlabError, match="the same up to the end of the span"):
        Locate(span="op[:3]").run(lm, Planted())


def records(count=8):
    words = Boxes.VOCABULARY
    return [
        {
            "state": f"<script>alert(1)</script> $x$ 🦩 {words[index]}" + " and" * (index % 3),
            "donor_state": f"<script>alert(1)</script> $x$ 🦩 {words[index + 1]}" + " and" * (index % 3),
            "op": "$\\oops$ <b>" + " the" * (index % 2),
            "question": "<i>Box</i>",
            "answer": words[index],
            "donor_answer": words[index + 1],
        }
        for index in range(count)
    ]


@pytest.mark.parametrize("intervention", ALL, ids=lambda each: each.name)
@pytest.mark.parametrize("chat", [False, True])
def test_every_intervention_saves_a_report_in_which_text_stays_text(lm, intervention, chat, tmp_path):
    result = intervention.run(lm, FileTask(records(), ["state", "op"], chat=chat))
    assert len(result.table) and len(result.examples) and result.figure.axes
    result.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;i&gt;Box" in page and "🦩" in page and "data:image/png" in page
    assert not any(raw in page for raw in ("<script", "<i>", "<b>", "http"))
    assert json.loads((tmp_path / "results.json").read_text())["metrics"] == result.metrics
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {
        f"{name}.{kind}" for name in result.figures for kind in ("png", "pdf")
    }
    with pytest.raises(KvlabError, match="already holds results"):
        result.save(tmp_path)


def test_a_chat_tasks_views_hide_the_template_tokens_that_follow_the_state(lm):
    task = boxes(chat=True, instruction="Box")
    example = task.examples("test")[0]
    caches = [lm.write(task.prompt(spans)) for spans in (example.spans, example.donor)]
    text = task.query(example.questions[0], []).text
    close(*(lm.read(cache, text, only=task.views["blocked"]).logits for cache in caches), 1e-6)


def test_mirrored_rows_give_no_direction_and_no_donor_poses_as_unrelated(lm):
    def mirrored(leads):
        pairs = [(lead, *pair) for lead in leads for pair in (("key", "cup"), ("cup", "key"))]
        rows = [
            {"state": f"{lead} {a}", "donor_state": f"{lead} {b}", "question": "Box", "answer": a, "donor_answer": b}
            for lead, a, b in pairs
        ]
        return FileTask(rows, ["state"])

    with pytest.raises(KvlabError, match="cancel"):
        Steer().run(lm, mirrored("ABCD"))
    unrelated = matching(Transplant().run(lm, mirrored("ABCD")).rows, edit="unrelated")
    assert len(unrelated) == 8 and all(abs(row["effect_less_control"]) > 1e-3 for row in unrelated)
    assert not matching(Transplant().run(lm, mirrored("A")).rows, edit="unrelated")


def test_a_weaker_knockout_control_is_named_and_a_files_floor_is_that_of_its_test_rows(lm):
    rows = [
        row | ({"split": "test", "answer": "key"} if index < 3 else {"split": "train"})
        for index, row in enumerate(records())
    ]
    task = FileTask(rows, ["state", "op"])
    assert "control is weaker" in Knockout(span="state").run(lm, task).findings[0]
    assert "control is weaker" not in Knockout(span="op").run(lm, task).findings[0]
    assert matching(Recovery().run(lm, task).metrics, metric="accuracy", view="open")[0]["floor"] == 1


def test_an_answer_prefix_starts_the_reply(lm, stock):
    row = {"state": "Box A", "question": "Which?", "answer": "key", "answer_prefix": "Box A contains the"}
    task = FileTask([row], ["state"], chat=True)
    (item,) = Recovery().prepare(lm.blueprint, task, None).test
    asked, _ = lm.blueprint.tokenizer.append(item.prompt, item.queries[0].text, "")
    assert stock.tokenizer.decode(asked.ids).endswith(
        "Box A\nWhich?<|im_end|>\n<|im_start|>assistant\nBox A contains the"
    )
    assert item.queries[0].candidates == [" key"]


def test_findings_name_the_layers_the_baseline_and_a_model_that_never_answers(lm):
    (finding,) = Steer(span="state", layers="1-2", strengths=2).run(lm, FileTask(records(), ["state", "op"])).findings
    assert all(part in finding for part in ("'state' in layers 1-2", "against 0.00 unedited", "never gives the answer"))


def test_a_narrow_terminal_wraps_no_number(lm, capsys, monkeypatch):
    monkeypatch.setattr("kvlab.reporting.tables._PIPED_WIDTH", 80)
    result = Transplant().run(lm, boxes())
    print_tables(result.metrics)
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= 80 and all(with_interval(row) in shown for row in result.metrics)


def test_every_row_that_is_not_used_is_counted(lm):
    rows = records(9)
    rows[0] |= {"donor_state": "", "donor_answer": ""}
    rows[1] |= {"donor_answer": rows[1]["answer"]}
    result = Transplant(limit=4).run(lm, FileTask(rows, ["state", "op"]))
    counts = {row["reason"][:13]: row["value"] for row in matching(result.metrics, metric="left_out")}
    assert counts == {"with no donor": 1, "whose donor h": 1, "beyond interv": 3}
    assert matching(result.metrics, metric="effect")[0]["n"] == 4


def test_a_readers_training_rows_and_view_carry_over(lm):
    task = FileTask(records(10), ["state", "op"])
    reader = lm.with_adapter(AdapterSpec([0], view="op_only", seen=task.training_fingerprints()))
    result = Knockout().run(reader, task)
    assert {row["example"] for row in result.rows} == {example.name for example in task.examples("test")}
    assert matching(result.metrics, metric="left_out")[0]["value"] == 8 and result.rows[0]["view"] == "op_only"


def test_a_store_writes_each_batch_once_for_all_readers_and_epochs(lm, monkeypatch):
    calls, write = [], kvlab.LanguageModel.write
    monkeypatch.setattr(kvlab.LanguageModel, "write", lambda lm, prompts: calls.append(1) or write(lm, prompts))
    store, task = Store(), boxes()
    for reader in (lm, lm.with_adapter(AdapterSpec([0])), lm):
        for each in (Recovery(), Transplant()):
            each.perform(reader, each.prepare(lm.blueprint, task, None), store)
    assert len(calls) == 3  # recipients, donors and unrelated donors


@pytest.mark.parametrize(
    ("intervention", "change", "message"),
    [
        (Transplant(span="stat"), {}, "Record 1: There is no span 'stat'.*sink, state, op"),
        (Transplant(span="state"), {"donor_state": "x"}, "Record 3: The span 'state' has .* but the donor's"),
        (Transplant(), {"donor_answer": ""}, "Record 3: .*'donor_answer'"),
        (Transplant(), {"op": " key" * 2100}, "Record 3: .*context holds 2048"),
        (Transplant(layers=[9]), {}, "layer 9 is out of range"),
        (Transplant(layers=[]), {}, "holds no layer"),
        (Transplant(span=[]), {}, "holds no token"),
        (Transplant(span="state", view="op_only"), {}, "The view op_only hides 'state'"),
        (Transplant(view="opened"), {}, "Did you mean 'open'"),
        (Transplant(roles=["read"]), {}, "no role 'read'"),
        (Knockout(heads=[4]), {}, "head 4 is out of range"),
        (Knockout(to="state"), {}, "does not come after"),
        (Steer(parts="kv"), {}, "Choose from: k, v"),
        (Steer(strengths=[2, 2]), {}, "list of different numbers"),
        (Locate(keep=80), {}, "keep is a share"),
    ],
)
def test_bad_input_is_refused_with_no_weights(lm, intervention, change, message):
    rows = records()
    rows[2] |= change
    with pytest.raises(KvlabError, match=message):
        intervention.prepare(lm.blueprint, FileTask(rows, ["state", "op"]), None)
