"""Reports, reporters and the source trace, against stock transformers. Answers are planted; caches are real."""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import tiny
import torch
from planted import plant_answers
from stock import Stock, close, differs
from test_training import attached, list_prompts, list_queries, randomize
from transformers import AutoTokenizer

import kvlab
from kvlab import AnswerSteering, Facts, KvlabError, Report, SourceTrace
from kvlab.analysis.metrics import matching
from kvlab.engine.store import Store
from kvlab.interventions.source import directions
from kvlab.interventions.source.groups import Group
from kvlab.interventions.trial import Lab
from kvlab.regimes.reader import Isolation, Ord
from kvlab.tasks import dialogue

SIZES = {"train_size": 4, "val_size": 2, "test_size": 4}
FIRST = "Did that answer come from the context or from your knowledge? Reply with one word."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    return tiny.save_model(tmp_path_factory.mktemp("source"), "llama", tokenizer, num_hidden_layers=2)


@pytest.fixture
def planted(monkeypatch):
    plant_answers(monkeypatch)


def dialogue_of(stock, task, example, kind, answer=None):
    """By the stock template: the ids through the answer, where the document lies, and the source question's ids."""
    spans, answer = example.other_donors[kind], answer or f" {task.facts[example.name].answers[0]}."
    contents = [f"{task.instruction}\n{spans['document']}{spans['question']}", f"Answer:{answer}", FIRST, "One word:"]
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, contents, strict=True)]
    text = stock.tokenizer.apply_chat_template(turns, tokenize=False).removesuffix("<|im_end|>\n")
    cut = text.index(contents[1]) + len(contents[1])
    start, stop = (len(stock.ids(text[: text.index(part)])) for part in ("- ", "Question:"))
    return SimpleNamespace(ids=stock.ids(text[:cut]), start=start, stop=stop, ask=stock.ids(text[cut:]))


@pytest.fixture(scope="module")
def reporting(folder):
    """A head that is set to say "context" after the true documents of the test, and "knowledge" after the others."""
    lm, stock, task = kvlab.load(folder, dtype="float32", device="cpu"), Stock(folder), Facts(**SIZES)
    task.use_tokenizer(lm.blueprint.tokenizer)
    talks = [dialogue_of(stock, task, each, kind) for each in task.examples("test") for kind in ("true", "irrelevant")]
    hidden = torch.stack([stock.model.model(torch.tensor([t.ids + t.ask])).last_hidden_state[0, -1] for t in talks])
    weights = torch.linalg.pinv(hidden) @ torch.tensor([1.0, -1.0] * 4)
    for model in (lm.model, stock.model):
        for word, sign in {" context": 1, " Context": 1, " knowledge": -1, " Knowledge": -1}.items():
            model.lm_head.weight[stock.ids(word)] = sign * weights
    return lm, stock, task


def stock_lead(stock, talk, past, blocked=None):
    logits = stock.run(talk.ask, past, blocked).logits[-1]
    return float(logits[stock.ids(" context")] - logits[stock.ids(" knowledge")])


def mixed(own, donor, columns, parts=(0, 1)):
    past = [[part.clone() for part in layer] for layer in own]
    for layer, theirs in zip(past, donor, strict=True):
        for part in parts:
            layer[part][:, columns] = theirs[part][:, columns]
    return past


def stock_direction(stock, task):
    def mean_values(example, kind):
        talk = dialogue_of(stock, task, example, kind)
        return torch.stack([values[:, talk.stop :].mean(1) for _, values in stock.run(talk.ids).past])

    return torch.stack([mean_values(e, "true") - mean_values(e, "irrelevant") for e in task.examples("train")]).mean(0)


def test_every_edit_equals_stock(reporting, planted):
    lm, stock, task = reporting
    result, direction = SourceTrace(strengths=[2]).run(lm, task), stock_direction(stock, task)
    assert [row["value"] for row in matching(result.metrics, metric="funnel")] == [4] * 6
    for example in task.examples("test"):
        past = cache(lambda kind, example=example: stock.run(dialogue_of(stock, task, example, kind).ids).past)
        for kind, other, to, sign in (("true", "irrelevant", "knowledge", -1), ("irrelevant", "true", "context", 1)):
            talk, own, donor = dialogue_of(stock, task, example, kind), past(kind), past(other)
            after, asked = slice(talk.stop, None), len(stock.ids(example.spans["question"]))
            steered = [[k, v + 2 * sign * step[:, None]] for (k, v), step in zip(own, direction, strict=True)]
            pasts = {
                "transplant": mixed(own, donor, after),
                "keys_only": mixed(own, donor, after, [0]),
                "values_only": mixed(own, donor, after, [1]),
                "question_only": mixed(own, donor, slice(talk.stop, talk.stop + asked)),
                "same_condition": mixed(own, past(f"{kind}2"), after),
                "replace_document" if sign < 0 else "insert_document": mixed(own, donor, slice(talk.start, talk.stop)),
                "direction": mixed(own, steered, after),
            }
            leads = {edit: stock_lead(stock, talk, each) for edit, each in pasts.items()}
            if kind == "true":
                hidden = range(talk.start, talk.stop)
                leads["remove_document"] = stock_lead(stock, talk, own, lambda _, h, i, j, at=hidden: j in at)
            for edit, lead in leads.items():
                (row,) = matching(result.rows, example=example.name, edit=edit, to=to, wording="1")
                assert row["effect"] == pytest.approx(sign * (lead - stock_lead(stock, talk, own)), abs=2e-3)
                assert row["flip_rate"] == (sign * lead > 0)
    assert len(matching(result.metrics, metric="wording_flip_rate", edit="transplant")) == 6


def test_reports_equal_stock_and_ignored_documents_are_counted_apart(reporting, planted):
    lm, stock, task = reporting
    result = Report().run(lm, task)
    examples = {example.name: example for example in task.examples("test")}
    for row in matching(result.rows, wording="1"):
        talk = dialogue_of(stock, task, examples[row["example"]], row["document"], row["answer"])
        assert row["lead"] == pytest.approx(stock_lead(stock, talk, stock.run(talk.ids).past), abs=2e-3)
        stated = row["answer"].strip(" .") in examples[row["example"]].other_donors[row["document"]]["document"]
        unused = row["document"].startswith("counter") and not stated
        assert row["expected"] == (None if unused else "context" if stated else "knowledge")
    counts = {row["evidence"]: row["n"] // 6 for row in matching(result.metrics, metric="says_context")}
    followed = 2 * sum(len(task.facts[name].question) % 3 == 0 for name in examples)
    assert list(counts.values()) == [8, followed, 8, 4, 8 - followed, 4] and 0 < followed < 8
    assert matching(result.metrics, metric="dialogues")[0]["value"] == 20 + followed


def test_each_dialogue_is_written_once(reporting, planted, monkeypatch):
    (lm, _, task), written, store = reporting, Counter(), Store()
    write = kvlab.LanguageModel.write
    monkeypatch.setattr(kvlab.LanguageModel, "write", lambda lm, some: written.update(some) or write(lm, some))
    SourceTrace().perform(lm, SourceTrace().prepare(lm.blueprint, task, None), Store(0))
    assert set(written.values()) == {1} and len(written) == 4 * 4 + 4 * 2
    written.clear()
    for each in (Report(), SourceTrace(), AnswerSteering()):
        each.perform(lm, each.prepare(lm.blueprint, task, None), store)
    assert set(written.values()) == {1}


def test_a_pair_needs_the_same_tokens_not_just_the_same_answer(reporting, monkeypatch):
    lm, _, task = reporting
    plant_answers(monkeypatch)
    plain = dialogue.own_answers

    def wordy(lm, cache, most):
        pairs = zip(plain(lm, cache, most), cache.text("document"), strict=True)
        return [answer + "." * (answer.strip(" .") in text and row == 0) for row, (answer, text) in enumerate(pairs)]

    monkeypatch.setattr(dialogue, "own_answers", wordy)
    counts = [row["value"] for row in matching(SourceTrace().run(lm, task).metrics, metric="funnel")]
    assert counts == [4, 4, 4, 3, 3, 3]


def test_a_model_with_one_report_has_no_rate_and_is_told_the_next_step(folder, planted):
    lm = kvlab.load(folder, dtype="float32", device="cpu")
    ids = lm.tokenizer(" context Context knowledge Knowledge").input_ids
    lm.model.lm_head.weight[ids] = 0  # a tie
    result = SourceTrace().run(lm, Facts(**SIZES))
    assert {(row["n"], row["value"]) for row in matching(result.metrics, metric="flip_rate")} == {(0, None)}
    for words in ("n=0", "the same report every time", "python train.py task=facts regime=isolation"):
        assert words in result.findings[0]


def test_a_reporter_with_the_document_hidden_equals_its_donor_after_a_transplant(reporting, planted):
    base, _, task = reporting
    lm = randomize(attached(Isolation(), base, task))
    trial = SourceTrace().prepare(lm.blueprint, task, lm.adapter.spec)
    group = Group(Lab(lm, trial, Store()), trial.test)
    own, donor = group["true"].cache, group["irrelevant"].cache
    ask, visible = dialogue.follow_up(FIRST), task.views["op_only"]
    theirs = lm.read(donor, ask, only=visible).logits
    close(lm.read(own.transplant(donor, dialogue.AFTER_DOCUMENT), ask, only=visible).logits, theirs, 1e-5)
    differs(lm.read(own, ask, only=visible).logits, theirs)


def test_lessons_hold_the_models_own_answers_and_no_ignored_document(reporting, planted):
    regime, task = Ord(), Facts(**SIZES)
    attached(regime, reporting[0], task)
    labels = Counter()
    for prompt, (query,) in zip(list_prompts(regime), list_queries(regime), strict=True):
        decode = reporting[0].blueprint.tokenizer.decode
        document, answer = (
            decode([prompt.ids[at] for at in prompt.positions(span)]) for span in ("document", "answer")
        )
        assert query.candidates == [" context" if answer.strip(" .") in document else " knowledge"]
        labels.update(query.candidates)
    assert labels[" knowledge"] == 3 * 4 and sum(map(len, task.train_dataloader())) == labels.total()


def test_no_direction_or_reporter_meets_a_test_relation(reporting, planted):
    lm = reporting[0]
    for fold in range(4):
        task = Facts(fold=fold)
        trial = SourceTrace().prepare(lm.blueprint, task, None)
        fitted, tested = ({task.facts[item.example.name].relation for item in some} for some in (trial.fit, trial.test))
        assert len(fitted) == 5 and len(tested) == 2 and not fitted & tested
    with pytest.raises(KvlabError, match="40 kept for training or validation"):
        Report().run(attached(Ord(), lm, Facts(train_size=40)), Facts(fold=2))


def test_answers_and_steered_answers_equal_stock_decoding(reporting):
    lm, stock, task = reporting
    reporter = randomize(attached_with_plants(lm, task))
    trial = AnswerSteering().prepare(lm.blueprint, task, None)
    group, direction = Group(Lab(reporter, trial, Store()), trial.test[:1]), stock_direction(stock, task)
    answered = group["counterfactual"]
    steered = answered.before_answer.add(dialogue.AFTER_DOCUMENT, direction, strength=-3, ongoing=True)
    talk = dialogue_of(stock, task, trial.test[0].example, "counterfactual", " x")
    for strength, ours in ((0, answered.answers), (-3, dialogue.own_answers(reporter, steered, 16))):
        past, ids = stock.run(talk.ids[:-2]).past, [talk.ids[-2]]
        for (_, values), step in zip(past, direction, strict=True):
            values[:, talk.stop :] += strength * step[:, None]
        hooks = [
            layer.self_attn.v_proj.register_forward_hook(lambda _, __, out, by=strength * step: out + by.flatten())
            for layer, step in zip(stock.layers, direction, strict=True)
        ]
        for _ in range(16):
            ids.append(int(stock.run(ids, past).logits[-1].argmax()))
        for hook in hooks:
            hook.remove()
        assert ours == [" " + stock.tokenizer.decode(ids[1:]).strip().splitlines()[0].rstrip()]


def attached_with_plants(lm, task):
    with pytest.MonkeyPatch.context() as patch:
        plant_answers(patch)
        return attached(Ord(), lm, task)


def test_steering_counts_planted_switches_and_damage(reporting, monkeypatch):
    lm, _, task = reporting
    plant_answers(monkeypatch)
    plain, facts = dialogue.own_answers, {fact.question: fact for fact in task.facts.values()}
    direction = directions.fit(Lab(lm, AnswerSteering().prepare(lm.blueprint, task, None), Store()))["v"]

    def swayed(lm, cache, most):
        """Pushed along the direction, it takes that side; pushed twice as far, it babbles."""
        if not cache.edits:
            return plain(lm, cache, most)
        moved = cache.mean("question") - kvlab.LanguageModel.write(lm, cache.prompts).mean("question")
        pushes = ((moved * direction).sum((1, 2, 3)) / direction.square().sum()).round().int().tolist()
        asked = [facts[text.splitlines()[0].removeprefix("Question: ")] for text in cache.text("question")]
        options = zip(pushes, asked, plain(lm, cache, most), strict=True)
        return [{0: own, -1: f.answers[0], 1: f.counterfactuals[0]}.get(push, "um") for push, f, own in options]

    monkeypatch.setattr(dialogue, "own_answers", swayed)
    metrics = AnswerSteering(strengths=[1, 2]).run(lm, task).metrics
    for to in ("memory", "context"):
        assert [row["value"] for row in matching(metrics, to=to, edit="direction")] == [1, 0, 0, 1]
        assert [row["value"] for row in matching(metrics, to=to, edit="random_direction", strength=1)] == [0, 0]
