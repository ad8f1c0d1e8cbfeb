"""What a result may depend on, and what its summary may claim."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from corpora import problem
from scripted import INPUTS

import kvlab
from kvlab.analysis.comparisons import paired_difference
from kvlab.analysis.metrics import estimate, matching, share_of
from kvlab.interventions import effects
from kvlab.interventions.attention import accessibility

WORDS = kvlab.Boxes.VOCABULARY
SIMULATION_COUNT = 600


def build_rows(names=("Box",), count=24):
    """Each row has a context and a donor of its own. Every word but an unknown name is one token."""
    return [
        {
            "fact": f"{names[index % len(names)]} contains the {own} and {WORDS[index // 8]}",
            "donor_fact": f"{names[index % len(names)]} contains the {donor} and {WORDS[index // 8]}",
            "question": "Box contains the",
            "answer": own,
            "donor_answer": donor,
        }
        for index in range(count)
        for own, donor in [(WORDS[index % 8], WORDS[8 + index % 8])]
    ]


def replace_effects(monkeypatch, compute_effect):
    """Give each row of a comparison the effect `compute_effect(row)`, and recompute its margin over the main edit."""
    compare = effects.compare

    def compare_with_replaced_effects(lab, batch, variants, main):
        rows, main_effects = compare(lab, batch, variants, main), {}
        for row in rows:
            if "effect" in row:
                key, row["effect"] = (row["example"], row["question"]), compute_effect(row)
                if row["edit"] == main:
                    main_effects[key] = row["effect"]
                else:
                    row["effect_less_control"] = main_effects[key] - row["effect"]
        return rows

    monkeypatch.setattr(effects, "compare", compare_with_replaced_effects)


@pytest.mark.parametrize("kind", [kvlab.Transplant, kvlab.Knockout, kvlab.Steer, kvlab.Locate])
def test_results_ignore_row_order_and_file_name(kind, lm, tmp_path):
    frame = pd.DataFrame(build_rows()).assign(note="Swap the contents")
    frame.to_csv(tmp_path / "table.csv", index=False)
    frame.sample(frac=1, random_state=0).to_json(tmp_path / "other.jsonl", orient="records", lines=True)
    first, second = (
        kind(span="fact", limit=6).run(lm, kvlab.FileTask(tmp_path / name, ["fact", "note"]))
        for name in ("table.csv", "other.jsonl")
    )
    assert first.metrics == second.metrics
    assert first.findings == second.findings


def test_training_examples_and_split_sizes_ignore_row_order(tmp_path):
    lines, tasks = [json.dumps(problem(count, 44)) + "\n" for count in range(3, 43)], []
    for step in (1, -1):
        (tmp_path / "train.jsonl").write_text("".join(lines[::step]))
        tasks.append(
            [kvlab.Gsm8k(tmp_path / "train.jsonl", train_size=5), kvlab.FileTask(build_rows()[::step], "fact")]
        )
    for first, second in zip(*tasks, strict=True):
        assert [example.spans for example in first.lessons()] == [example.spans for example in second.lessons()]


@pytest.mark.parametrize(("name", "min_count"), [("donor-ring.csv", 9), ("locate-sorted.csv", 100)])
def test_fit_and_test_share_no_context(name, min_count, lm):
    trial = kvlab.Steer().prepare(lm.blueprint, kvlab.FileTask(INPUTS / name, ["fact"]), None)
    fit, test = (
        {spans["fact"] for item in items for spans in (item.example.spans, item.example.donor)}
        for items in (trial.fit, trial.test)
    )
    assert not fit & test
    assert min(len(trial.fit), len(trial.test)) >= min_count


def test_one_context_is_named_as_the_cause(lm):
    rows = [build_rows()[0] | {"question": f"{word} contains the"} for word in WORDS]
    with pytest.raises(kvlab.KvlabError, match="all 16 examples share one context"):
        kvlab.Steer().run(lm, kvlab.FileTask(rows, ["fact"]))


@pytest.mark.parametrize("sizes", [[60] + [2] * 20, [30, 8, 2], [40] * 3], ids=["one_large", "unequal", "three"])
@pytest.mark.parametrize("is_rate", [False, True])
def test_intervals_cover_with_few_or_unequal_units(sizes, is_rate):
    random, units, covered_count = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes), 0
    for _ in range(SIMULATION_COUNT):
        if is_rate:
            values = random.random(len(units)) < random.beta(1, 1, len(sizes))[units]
        else:
            values = 0.5 + random.normal(size=len(sizes))[units] + random.normal(size=len(units))
        row = estimate([{"unit": unit, "x": value} for unit, value in zip(units, values.tolist(), strict=True)], "x")
        covered_count += row["low"] <= 0.5 <= row["high"]
    assert covered_count / SIMULATION_COUNT >= 0.93


@pytest.mark.parametrize("count", [8, 16, 32])
@pytest.mark.parametrize(("gain", "loss"), [(0.1, 0), (0.2, 0.05), (0.9, 0)])
def test_paired_difference_of_rates_covers_and_stays_in_range(count, gain, loss):
    random, covered_count = np.random.default_rng(0), 0
    for _ in range(SIMULATION_COUNT):
        changes = random.choice([1, -1, 0], count, p=[gain, loss, 1 - gain - loss]).tolist()
        first, second = ([{"unit": unit, "x": x == sign} for unit, x in enumerate(changes)] for sign in (1, -1))
        row = paired_difference(first, second, "x")
        assert -1 <= row["low"] < row["high"] <= 1
        covered_count += row["low"] <= gain - loss <= row["high"]
    assert covered_count / SIMULATION_COUNT >= 0.93


@pytest.mark.parametrize("curves", [[[3, 2, 1], [1, 3, 2]], [[3, 2, 1]] * 5])
def test_gar_intervals_stay_in_range(curves):
    rows = [
        {
            "closure": "none",
            "window": 9,
            "example": unit,
            "unit": unit,
            "turn": turn,
            "gar": gar / 4,
            "uniform_gar": 0.1,
        }
        for unit, curve in enumerate(curves)
        for turn, gar in enumerate(curve)
    ]
    metrics = accessibility.summary(rows)
    (tau,) = matching(metrics, metric="kendall_tau")
    assert -1 <= tau["low"] < tau["high"] <= 1
    assert all(0 <= row["low"] <= row["high"] <= 1 for row in matching(metrics, metric="gar"))


def test_ratio_interval_ends_where_the_t_test_starts_to_reject():
    random = np.random.default_rng(0)
    wholes = 2 + random.normal(size=8)
    rows = [{"unit": unit, "whole": whole, "part": whole / 2 + random.normal()} for unit, whole in enumerate(wholes)]
    share = share_of(rows, "part", "whole")
    for end in ("low", "high"):
        residuals = [row | {"x": row["part"] - share[end] * row["whole"]} for row in rows]
        assert estimate(residuals, "x")[end] == pytest.approx(0, abs=1e-4)
    assert share_of([row | {"whole": row["whole"] - 2} for row in rows], "part", "whole")["low"] is None


def test_head_sweep_names_no_head_under_a_true_null(lm, monkeypatch):
    random, claim_count, task = np.random.default_rng(0), 0, kvlab.Boxes(test_size=8)
    replace_effects(monkeypatch, lambda row: random.normal())
    for _ in range(40):
        claim_count += bool(re.search(r"head \d", kvlab.Knockout(sweep="heads").run(lm, task).findings[0]))
    assert claim_count <= 3


def test_head_sweep_ranks_by_size_and_states_the_direction(lm, monkeypatch):
    random, sizes = np.random.default_rng(0), {(0, 1): (3, 0.1), (2, 3): (-2, 0.1), (3, 0): (-0.2, 0.01)}

    def compute_effect(row):
        return random.normal(*sizes.get((row.get("layer"), row.get("head")), (0, 0.1))) * (row["edit"] == "knockout")

    replace_effects(monkeypatch, compute_effect)
    (finding,) = kvlab.Knockout(sweep="heads").run(lm, kvlab.Boxes(test_size=8)).findings
    assert re.findall(r"layer \d head \d \w+", finding) == ["layer 0 head 1 raises", "layer 2 head 3 lowers"]


def test_effect_away_from_the_donor_is_no_success(lm, monkeypatch):
    random, task = np.random.default_rng(0), kvlab.FileTask(build_rows(), ["fact"])
    replace_effects(monkeypatch, lambda row: random.normal(-3 * (row["edit"] == "transplant"), 0.1))
    assert "away from the donor's answer" in kvlab.Transplant().run(lm, task).findings[0]
    assert re.search("No site is named.*away from the donor's answer", kvlab.Locate().run(lm, task).findings[0])


@pytest.mark.parametrize(("noise", "is_confirmed"), [(0.01, True), (1, False)])
def test_locate_confirms_only_by_the_interval_of_share_kept(noise, is_confirmed, lm, monkeypatch):
    random = np.random.default_rng(0)
    errors = iter(np.tile([noise, -noise], 10**4))

    def compute_effect(row):
        return 0.9 + next(errors) if row.get("site") == "window" else 1 + random.normal(0, 0.01)

    replace_effects(monkeypatch, compute_effect)
    result = kvlab.Locate().run(lm, kvlab.FileTask(build_rows(), ["fact"]))
    (share,) = matching(result.metrics, metric="share_kept")
    assert share["low"] < share["value"] < share["high"]
    assert ("confirms" in result.findings[0]) == is_confirmed


def test_locate_counts_out_examples_whose_name_has_more_tokens(lm):
    task = kvlab.FileTask(build_rows(names=("Box", "Box", "Qz")), ["fact"])
    result = kvlab.Locate().run(lm, task)
    assert [row["value"] for row in result.metrics if "layout" in row.get("reason", "")] == [8]
    assert {row["token"] for row in matching(result.metrics, metric="effect", split="fit")} == set(range(7))
