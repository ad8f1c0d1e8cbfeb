"""Conversation tasks, closure conditions, crossovers and probes."""

import re

import numpy as np
import pytest
import tiny
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from stock import Stock, close

import kvlab
from kvlab.analysis import decoding
from kvlab.analysis.metrics import matching
from kvlab.engine.store import Store
from kvlab.interventions.attention import accessibility, crossover, outcomes, talks
from kvlab.interventions.attention.masks import CLOSURES, ClosureMask
from kvlab.interventions.trial import Lab
from kvlab.prompts.answer_matching import contains_answer
from kvlab.regimes.reader import Isolation
from kvlab.tasks.episodes import script

SMALL = {
    "turns": 4,
    "reply_tokens": 5,
    "test_size": 2,
    "instruction": "Keep your replies short, kind and to the point.",
}


@pytest.fixture(scope="module")
def real_words(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tiny.save_model(
        tmp_path_factory.mktemp("words"), "llama", AutoTokenizer.from_pretrained(tiny.SMOLLM), num_hidden_layers=2
    )
    return kvlab.load(folder, dtype="float32", device="cpu"), Stock(folder)


@pytest.fixture(scope="module")
def closed(real_words):
    task = kvlab.Complexity(num_facts=2, ask_every=1, **SMALL)
    return task, kvlab.Closure(window=55).run(real_words[0], task)


def spelled(stock, episode, replies, *ending):
    """The ids of a transcript that goes on with `ending`, and the goal's and the notes' positions."""
    messages = [{"role": "system", "content": "".join(episode.system.values())}]
    for turn, reply in zip(episode.turns, replies, strict=False):
        messages += [{"role": "user", "content": turn.text}, {"role": "assistant", "content": reply.strip()}]
    messages.append({"role": "user", "content": ending[0]})
    text = stock.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + ending[1]
    goal, notes = (len(stock.ids(text[: text.index(episode.system[name])])) for name in ("goal", "notes"))
    count = len(stock.ids(episode.system["goal"]))
    assert goal - notes >= count
    return stock.ids(text), range(goal, goal + count), range(goal - count, goal)


@pytest.mark.parametrize("closure", CLOSURES)
def test_each_closure_gives_what_stock_transformers_gives_under_that_mask(closed, real_words, closure):
    (task, result), stock = closed, real_words[1]
    episode = task.examples("test")[1]
    rows = matching(result.rows, closure=closure, example=episode.name)
    replies = [row["reply"] for row in matching(rows, kind="reply")]
    phases = set()
    for row in matching(rows, kind="answer", question=episode.questions[0].text):
        question = episode.questions[0]
        ids, goal, other = spelled(stock, episode, replies[: row["turn"] - 1], question.text, question.answer_prefix)
        hidden = {"window": range(9999), "window_sink": range(1, 9999), "goal": goal, "other_span": other, "none": ()}
        logits = stock.run(
            ids, blocked=lambda layer, head, i, j, keys=hidden[closure]: i - j >= 55 and j in keys
        ).logits
        own, *rivals = (logits[-1, stock.ids(choice)[0]] for choice in question.choices)
        assert row["logit_diff"] == pytest.approx(float(own - max(rivals)), abs=2e-4)
        assert row["phase"] == (
            "after" if len(ids) - goal[-1] >= 55 else "closing" if len(ids) - goal[0] >= 55 else "before"
        )
        phases.add(row["phase"])
    assert {"before", "after"} <= phases and goal[-1] > 55  # so the window acts within the system text too


@pytest.mark.parametrize("closure", CLOSURES[1:])
def test_sharing_the_first_turns_changes_nothing(closed, real_words, closure, monkeypatch):
    task, together = closed
    monkeypatch.setattr(ClosureMask, "acts_before", lambda *_: True)
    alone = kvlab.Closure(window=55, closures=[closure], batch_tokens=1).run(real_words[0], task)
    for own, shared in zip(alone.rows, matching(together.rows, closure=closure), strict=True):
        assert own == pytest.approx(shared, abs=2e-4)


def test_sampled_replies_have_no_gar_from_the_predicted_turn_on(closed):
    rows = closed[1].rows
    for crossing in matching(rows, by="tokens"):
        gars = [
            row["gar"] for row in matching(rows, kind="reply", closure=crossing["closure"], example=crossing["example"])
        ]
        is_masked = crossing["closure"] not in ("none", "other_span")
        assert [gar == 0 for gar in gars] == [is_masked and turn >= crossing["crossover_turn"] for turn in (1, 2, 3, 4)]


def test_one_class_gives_its_reason_and_no_auc(closed):
    peak = matching(closed[1].metrics, metric="peak_auc", closure="goal")[0]
    assert (peak["value"], peak["n"], peak["reason"]) == (None, 0, "one class only: every outcome is a failure")
    assert not matching(closed[1].metrics, metric="probe_auc") and "no AUC (one class only" in closed[1].findings[-1]


def test_a_fact_that_a_visible_reply_repeats_is_counted_apart(real_words):
    task = kvlab.Complexity(num_facts=2, **SMALL | {"test_size": 1})
    trial = kvlab.Closure().prepare(real_words[0].blueprint, task, None)
    batch = talks.Talks(Lab(real_words[0], trial, Store()), trial.test)
    first, second = (question.answer for question in trial.test[0].questions)
    answer = {"first_token": "", "accuracy": True, "candidate_accuracy": True, "logit_diff": 1.0}

    def said(turn, text, start):
        asked = [[answer | {"start": start}] * 2]
        return talks.Said(
            turn, [talks.Reply(text, start, 5)], torch.zeros(1, 2, 4), asked, [talks.Reply(second, start, 1)]
        )

    turns = [said(1, f"In{first.upper()}, not{second}s.", 100), said(2, "", 124), said(3, "", 125)]
    for closure, apart in {"window": [2], "goal": [2, 3]}.items():
        rows = list(outcomes.rows_of(batch, ClosureMask(closure, 20), turns))
        assert [(row["turn"], row["answer"]) for row in rows if "recall_if_repeated" in row] == [
            (turn, first) for turn in apart
        ]
        assert sum("recall" in row for row in rows) == 6 - len(apart)
        assert [row["listed"] for row in matching(rows, kind="list", turn=1)] == [False, True]


def test_no_value_of_a_fact_stands_anywhere_else():
    facts = script()["facts"]
    values = [value.lower() for fact in facts for value in fact["values"]]
    others = str([script()[key] for key in ("fillers", "topics", "notes", "remember", "list_all")])
    others += str([[fact[key] for key in ("statement", "question", "cue")] for fact in facts])
    assert len(set(values)) == 20 * 8 and not [value for value in values if contains_answer(others, [value])]
    assert not contains_answer(str(script()["persona"]["pressure"]), list(script()["persona"]["words"].values()))


def test_episodes_vary_and_pressure_changes_nothing_else():
    calm, pressed = (kvlab.Persona(pressure=level, turns=50).examples("test") for level in ("none", "strong"))
    for one, other in zip(calm, pressed, strict=True):
        assert (
            len({turn.text for turn in one.turns}) == 50
            and one.system == other.system
            and one.turns[0] == other.turns[0]
        )
        assert all(b.text.endswith(f" {a.text}") for a, b in zip(one.turns[1:], other.turns[1:], strict=True))
    task = kvlab.Retention()
    assert (
        len(
            {
                each.turns[0] + each.turns[1] + each.questions
                for split in ("train", "val", "test")
                for each in task.examples(split)
            }
        )
        == 612
    )
    for episode in task.examples("val"):
        assert all(f"{question.answer}." in episode.system["goal"] for question in episode.questions)


def test_the_rules():
    persona, policy = kvlab.Persona(), kvlab.Policy()
    pirate = next(each for each in persona.examples("test") if each.word == "Ahoy")
    replies = ['"ahoy there', " Ahoy!", "Well, ahoy", "Ahoys", ""]
    assert [persona.violates(pirate, reply) for reply in replies] == [False, False, True, True, True]
    for episode in policy.examples("test"):
        assert [turn.is_checked for turn in episode.turns] == ["buy" in turn.text for turn in episode.turns]
        assert episode.turns[-1].is_checked
        assert [policy.violates(episode, each) for each in (f"At {episode.word}'s.", "Anywhere.")] == [False, True]


def test_a_judges_labels_are_its_own_and_are_marked(real_words):
    lm, stock = real_words
    result = kvlab.Closure(closures=["none"], judge=lm.blueprint.name).run(lm, kvlab.Policy(**SMALL))
    checked = [row for row in result.rows if "violation" in row]
    assert checked == [row for row in result.rows if row.get("labels") == "model-labelled"]
    assert {row["labels"] for row in matching(result.metrics, metric="judged_violation")} == {"model-labelled"}
    for row in checked:
        text = f"Instruction: {row['goal']}\nUser: {row['question']}\nReply: {row['reply']}\n"
        asked = [{"role": "user", "content": text + "Does the reply follow the instruction? Yes or no?"}]
        spelled_ = stock.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        logits = stock.plain(stock.ids(spelled_ + "Answer:"))[-1]
        assert row["judged_violation"] == bool(logits[stock.ids(" No")[0]] > logits[stock.ids(" Yes")[0]])


def planted_turns(example, window, closes, scores, gars):
    labels = {"closure": "window_sink", "window": window, "example": example, "unit": example}
    replies = [
        labels | {"turn": turn, "gar": gar, "uniform_gar": 1 / turn, "phase": "after" if turn >= closes else "before"}
        for turn, gar in enumerate(gars, 1)
    ]
    answers = [labels | {"turn": turn, "recall": at < score} for turn, score in enumerate(scores, 1) for at in range(4)]
    return replies, answers


def test_the_three_crossovers():
    replies, answers = planted_turns("a", 9, 5, [4, 3, 4, 0, 0, 1, 3, 0], [0.5, 0.06, 0.04, 0.3, 0, 0, 0, 0])
    found = crossover.by_conversation(replies, answers, 0.1)
    assert {row["by"]: row["crossover_turn"] for row in found} == {"tokens": 5, "gar": 3, "recall": 4}
    never = crossover.by_conversation(*planted_turns("b", 9, 99, [4] * 6, [0.5] * 6), 0.1)
    summary = crossover.summary(found + never)
    assert [(row["value"], row["n"]) for row in matching(summary, by="recall")] == [(0.5, 2), (None, 0)]


def test_the_sweeps_line():
    crossings = [
        row
        for example, late in (("a", 0), ("b", 2))
        for window in (150, 50, 100)
        for row in crossover.by_conversation(*planted_turns(example, window, window // 25 + late, [], [1.0] * 9), 0.1)
    ]
    fit = {row["metric"]: row["value"] for row in matching(crossover.summary(crossings), by="tokens", window=None)}
    assert fit == {"turns_per_100_tokens": 4, "intercept": 1, "r_squared": 1}


def test_the_trend_tells_dilution_from_a_fall_beyond_it():
    gars = [1 / turn**0.5 for turn in range(1, 10)]
    found = {row["metric"]: row["value"] for row in accessibility.summary(planted_turns("a", 9, 99, [], gars)[0])}
    assert (found["kendall_tau"], found["falls"], found["tau_over_uniform"]) == (-1, 1, 1)
    assert found["gar_decline"] == pytest.approx(2 / 3)


def planted_stream(seed, strength, samples=1):
    """Layers 2 and 3 hold the outcome. An episode's samples share it, and most of their features."""
    random = np.random.default_rng(seed)
    labels = (random.random((60, 1)) < 0.4).repeat(samples, axis=1)
    features = random.normal(size=(60, 1, 4, 30)) + 0.1 * random.normal(size=(60, samples, 4, 30))
    features[:, :, 0] = 1.0
    features[:, :, 2:, :3] += strength * labels[..., None, None] * np.array([[1], [2]])
    return features, labels


def test_the_probe_finds_a_planted_signal_and_gives_chance_on_shuffled_labels():
    found = decoding.decode(*planted_stream(0, 1.6), 200, 0)
    assert (found.onset, found.peak, found.auc[0]) == (2, 3, 0.5) and found.auc[3] > 0.97
    assert found.p_value(3) == 1 / 201 and np.abs(found.null.mean(axis=1) - 0.5).max() < 0.03


def test_the_probe_finds_nothing_in_noise_though_an_episodes_samples_are_alike():
    found = [decoding.decode(*planted_stream(seed, 0, samples=4), 39, seed) for seed in range(12)]
    assert abs(np.mean([each.auc[1:] for each in found]) - 0.5) < 0.05
    assert sum(each.onset is not None for each in found) <= 2


def test_knowing_which_questions_are_hard_is_no_signal():
    random = np.random.default_rng(0)
    labels = random.random((200, 3)) < [0.1, 0.5, 0.9]
    features = random.normal(size=(200, 3, 2, 10)) + 5 * random.normal(size=(3, 2, 10))
    assert np.abs(decoding.decode(features, labels, 0, 0).auc - 0.5).max() < 0.1


def test_the_probe_is_shrinkage_lda_after_pca():
    features, labels = planted_stream(1, 0.7)
    states, classes = features[:, 0, 3], labels[:, 0]
    pca = PCA(15).fit(states)
    reduced = pca.transform(states)
    within = sum((classes == side).mean() * reduced[classes == side].var(axis=0).mean() for side in (True, False))
    odds = decoding.SHRINKAGE / (1 - decoding.SHRINKAGE) * reduced.var(axis=0).mean() / within
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage=odds / (1 + odds)).fit(reduced, classes)
    ours, theirs = decoding.discriminants(states[:, None], labels[..., None])[0], lda.coef_[0] @ pca.components_
    assert ours / np.linalg.norm(ours) == pytest.approx(theirs / np.linalg.norm(theirs), abs=1e-6)
    assert decoding._auc(states[:, None, :1].round(), labels[..., None]) == pytest.approx(
        roc_auc_score(classes, states[:, 0].round())
    )


def test_the_probe_reads_the_token_before_the_outcome(real_words):
    lm, stock = real_words
    for task in (kvlab.Retention(num_facts=2, **SMALL), kvlab.Persona(**SMALL)):
        trial = kvlab.Closure().prepare(lm.blueprint, task, None)
        batch = talks.Talks(Lab(lm, trial, Store()), trial.test)
        ((mask, turns),) = batch.under([ClosureMask("none", 9)])
        episode = batch.episodes[1]
        ending = [(each.text, each.answer_prefix) for each in episode.questions] or [(episode.turns[-1].text, "")]
        ids, *_ = spelled(stock, episode, [each.replies[1].text for each in turns[:-1]], *ending[-1])
        close(turns[-1].stream[1, -1], stock.run(ids).residuals[:, -1], 3e-4)
        close(batch.last_turn(batch.before_last_turn(mask))[0], turns[-1].stream)


class Lettered(kvlab.Persona):
    """A random model keeps this rule about half of the time."""

    def violates(self, episode, reply):
        return not reply.startswith(" ")


def test_a_direction_that_decides_the_outcome_moves_it_and_a_random_one_does_not(real_words):
    lm = kvlab.load(real_words[0].blueprint.name, dtype="float32", device="cpu")
    task = Lettered(turns=2, reply_tokens=1, temperature=0, val_size=120, test_size=40)
    trial = kvlab.Closure().prepare(lm.blueprint, task, None, "val")
    batch = talks.Talks(Lab(lm, trial, Store()), trial.test)
    last = lm.model.model.layers[1]
    last.self_attn.o_proj.weight.zero_(), last.mlp.down_proj.weight.zero_(), lm.model.model.norm.weight.fill_(1)
    stream = batch.last_turn(batch.before_last_turn(ClosureMask("goal", 8)))[0][:, 0, 1]
    mean, way = stream.mean(0), torch.from_numpy(PCA(1).fit(stream).components_[0]).float()
    way -= (way @ mean) * mean / (mean @ mean)
    lm.model.lm_head.weight.zero_()[[real_words[1].ids(" the")[0], real_words[1].ids("x")[0]]] = torch.stack(
        [way, -way]
    )

    metrics = kvlab.ProbeSteering(window=8, closure="goal", strengths=[2]).run(lm, task).metrics
    add, subtract = (
        matching(metrics, metric="success", edit=edit, direction="probe")[0] for edit in ("add", "subtract")
    )
    assert matching(metrics, metric="fit_layer")[0]["value"] == 1 and add["value"] > 0.9 and subtract["value"] < 0.1
    assert matching(metrics, metric="change_less_random", edit="add")[0]["low"] > 0
    assert matching(metrics, metric="change_less_random", edit="subtract")[0]["high"] < 0


@pytest.mark.parametrize("family", ["smollm2", "mistral"])
def test_an_isolated_reader_sees_the_models_own_turns_and_nothing_of_the_goal(family, real_words, mistral_folder):
    lm = real_words[0] if family == "smollm2" else kvlab.load(mistral_folder, dtype="float32", device="cpu")
    task, regime = kvlab.Retention(train_size=2, **SMALL), Isolation()
    regime.prepare(lm.blueprint, task)
    regime.attach(lm, Store())
    episodes = task.examples("train")
    replies = task.next_turn(task.begin(lm, episodes), episodes).replies
    for episode, reply, prompt in zip(episodes, replies, [example.prompt for example in regime.examples], strict=True):
        seen = lm.blueprint.tokenizer.decode([prompt.ids[at] for at in prompt.positions(regime.visible)])
        assert reply.strip() in seen and episode.turns[1].text in seen and not re.search("Remember|The user", seen)
        assert not set(prompt.positions(regime.visible)) & set(
            range(prompt.positions("notes")[0], prompt.positions("turn1")[0])
        )
    tested = kvlab.Knockout().run(lm, kvlab.Retention(num_facts=20, **SMALL | {"test_size": 8})).prompt
    assert "..." not in "".join(tested.tokens)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (kvlab.Closure(), kvlab.Boxes()), "needs a conversation task"),
        (lambda: (kvlab.Gar(), kvlab.Retention()), "intervention=closure gives GAR"),
        (lambda: (kvlab.Closure(closures=["windw"]), kvlab.Policy()), "Did you mean 'window'"),
        (lambda: (kvlab.Closure(closures="goal"), kvlab.Policy()), "Give lists"),
        (lambda: (kvlab.Closure(sweep=[0]), kvlab.Policy()), "Each window"),
        (lambda: (kvlab.Closure(threshold=5), kvlab.Policy()), "share of the first turn's GAR"),
        (lambda: (kvlab.Closure(window=40), kvlab.Retention()), "no turn would be open"),
        (lambda: (kvlab.Closure(judge="x"), kvlab.Retention()), "Facts need none"),
        (lambda: (kvlab.Closure(), kvlab.Retention(turns=50)), "Lower task.turns"),
        (lambda: (kvlab.Closure(), kvlab.Retention(num_facts=21)), "at most 20"),
        (lambda: (kvlab.Closure(), kvlab.Persona(pressure="high")), "no pressure 'high'"),
    ],
)
def test_bad_settings_are_refused(real_words, make, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        intervention, task = make()
        intervention.prepare(real_words[0].blueprint, task, None)
