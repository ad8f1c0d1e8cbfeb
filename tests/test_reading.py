"""Writing, reading, views and observers, against stock transformers."""

import pytest
import tiny
import torch
from prompts import DONORS, MINE, TEXT
from stock import close, differs

import kvlab
from kvlab import KvlabError, Query


def test_an_unedited_batch_equals_the_stock_model_on_each_prompt(pair):
    lm, stock = pair
    cache = lm.write(MINE)
    logits = lm.read(cache, TEXT).logits
    for row, prompt in enumerate(MINE):
        assert cache.input_ids[row] == [stock.tokenizer.bos_token_id, *stock.ids("".join(prompt.values()))]
        close(logits[row], stock.plain(cache.input_ids[row] + stock.ids(TEXT))[-1])
        close(logits[row], lm.read(lm.write(prompt), TEXT).logits[0])


def test_stored_tensors_are_the_stock_cache(pair):
    lm, stock = pair
    cache = lm.write(MINE)
    for row, positions in enumerate(cache.positions("op")):
        past = stock.run(cache.input_ids[row]).past
        close(cache.keys("op")[row], torch.stack([keys[:, positions] for keys, _ in past]))
        close(cache.values("op")[row], torch.stack([values[:, positions] for _, values in past]))


def test_the_wrapped_model_still_works_on_its_own(pair):
    lm, stock = pair
    ids = lm.write(MINE[0]).input_ids[0]
    close(lm.model(torch.tensor([ids])).logits[0], stock.plain(ids))


def test_each_prompt_can_have_its_own_text_or_none(pair):
    lm, stock = pair
    cache, texts = lm.write(MINE), [TEXT, "", "Box"]
    for ids, text, logits in zip(cache.input_ids, texts, lm.read(cache, texts).logits, strict=True):
        close(logits, stock.plain(ids + stock.ids(text))[-1])


VIEWS = {
    "hide": (lambda: kvlab.hide("op"), lambda at, end, layer, head, i, j: j in at("op")),
    "only": (lambda: kvlab.only("op"), lambda at, end, layer, head, i, j: 0 < j < end and j not in at("op")),
    "no sink": (lambda: kvlab.only("note", sink=False), lambda at, end, layer, head, i, j: j < at("note")[0]),
    "nothing": (lambda: kvlab.only([]), lambda at, end, layer, head, i, j: 0 < j < end),
    "window": (lambda: kvlab.window(4), lambda at, end, layer, head, i, j: j > 0 and i - j >= 4),
    "plain window": (lambda: kvlab.window(4, sink=False), lambda at, end, layer, head, i, j: i - j >= 4),
    "edges": (
        lambda: kvlab.cut("note", to="read[-2:]", layers=[1, 3], heads=[0, 3]) & kvlab.hide("op[-1]"),
        lambda at, end, layer, head, i, j: (
            (j in at("note") and i >= end + 3 and layer in (1, 3) and head in (0, 3)) or j == at("op")[-1]
        ),
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_and_the_attention_under_it(pair, name):
    (lm, stock), (view, rule) = pair, VIEWS[name]
    cache = lm.write(MINE[:2])
    reading = lm.read(cache, TEXT, view=view(), watch=["op", "sink"], residuals="read[-1]")
    differs(reading.logits, lm.read(cache, TEXT).logits)
    for row, ids in enumerate(cache.input_ids):
        at = cache.prompts[row].spans.get
        expected = stock.run(stock.ids(TEXT), stock.run(ids).past, lambda *edge: rule(at, len(ids), *edge))  # noqa: B023
        close(reading.logits[row], expected.logits[-1])
        close(reading.attention["op"][row], expected.attention[..., at("op")].sum(-1).mean(-1), 1e-5)
        close(reading.attention["sink"][row], expected.attention[..., 0].mean(-1), 1e-5)
        close(reading.residuals["read[-1]"][row], expected.residuals[:, -1:], 3e-4)


def test_changing_hidden_entries_changes_nothing(pair):
    lm, text = pair[0], TEXT
    cache = lm.write(MINE)
    wrecked = cache.add(["state", "note"], 1e3 * torch.randn(tiny.LAYERS, tiny.KV_HEADS, tiny.HEAD_DIM), parts="k")
    wrecked = wrecked.add(["state", "note"], 1e3 * torch.randn(tiny.LAYERS, tiny.KV_HEADS, tiny.HEAD_DIM))
    differs(lm.read(cache, text).logits, lm.read(wrecked, text).logits)
    for view in ({"hide": ["state", "note"]}, {"only": ["op"]}):
        assert torch.equal(lm.read(cache, text, **view).logits, lm.read(wrecked, text, **view).logits)
        assert lm.generate(cache, text, max_new_tokens=3, **view) == lm.generate(
            wrecked, text, max_new_tokens=3, **view
        )


@pytest.mark.parametrize(
    "view", [kvlab.hide("state"), kvlab.cut("state", to=["op", "note"]), kvlab.only(["op", "note"])]
)
def test_a_view_and_observers_during_a_write(pair, view):
    lm, stock = pair
    cache = lm.write(MINE, view=view, watch="op", residuals="op[:2]")
    logits = lm.read(cache, TEXT).logits
    for row, ids in enumerate(cache.input_ids):
        at = cache.prompts[row].spans
        written = stock.run(ids, blocked=lambda layer, head, i, j: j in at["state"] and i not in at["state"])  # noqa: B023
        close(logits[row], stock.run(stock.ids(TEXT), written.past).logits[-1])
        mass = written.attention[..., at["op"]].sum(-1)
        close(cache.observed.attention["op"][row], mass.mean(-1), 1e-5)
        close(cache.observed.attention_from("note")["op"][row], mass[..., at["note"]].mean(-1), 1e-5)
        close(cache.observed.residuals["op[:2]"][row], written.residuals[:, at["op"][:2]], 3e-4)


def test_extending_equals_one_write_and_leaves_the_source(pair):
    lm, _ = pair
    short = lm.write([{"state": prompt["state"]} for prompt in MINE], view=kvlab.window(6))
    before = lm.read(short, TEXT).logits
    grown = lm.extend(short, [{"op": prompt["op"], "note": prompt["note"]} for prompt in MINE], view=kvlab.window(6))
    whole = lm.write(MINE, view=kvlab.window(6))
    assert grown.input_ids == whole.input_ids
    close(lm.read(grown, TEXT).logits, lm.read(whole, TEXT).logits)
    assert torch.equal(lm.read(short, TEXT).logits, before)


def test_a_shared_prefix_is_computed_once_and_the_last_layer_stops_early(lm, stock):
    prompts = [{"lead": "Box A and Box B and Box C.\n" * 5, **prompt} for prompt in MINE]
    counts = {"first": 0, "last": 0}
    hooks = [
        lm.model.model.layers[index].mlp.register_forward_pre_hook(
            lambda _, args, name=name: counts.update({name: counts[name] + args[0].shape[1]})
        )
        for name, index in (("first", 0), ("last", -1))
    ]
    cache = lm.write(prompts)
    for hook in hooks:
        hook.remove()
    prefixes = {tuple(ids[:end]) for ids in cache.input_ids for end in range(1, len(ids) + 1)}
    assert counts == {"first": len(prefixes), "last": 0}
    for ids, logits in zip(cache.input_ids, lm.read(cache, TEXT).logits, strict=True):
        close(logits, stock.plain(ids + stock.ids(TEXT))[-1])


def test_work_cut_into_many_blocks_and_calls_is_the_same(pair, monkeypatch):
    lm, stock = pair
    monkeypatch.setattr("kvlab.engine.writing._BLOCK", 7)
    monkeypatch.setattr("kvlab.engine.scoring.get_rows_per_call", lambda network: 2)
    monkeypatch.setattr(lm.writer, "tokens_per_call", 8)
    cache = lm.write([*MINE, MINE[0]])
    scores = lm.score(cache, TEXT, [" key", " hat and the pen"])
    for ids, score in zip(cache.input_ids, scores, strict=True):
        close(
            score, torch.stack([logprob(stock, ids + stock.ids(TEXT), each) for each in (" key", " hat and the pen")])
        )


def test_attention_in_strips_is_the_same(pair, monkeypatch):
    lm, stock = pair
    monkeypatch.setattr("kvlab.engine.attention._STRIP", 2)
    more = [{"more": "Box A contains the hat.\n" * count} for count in range(len(MINE), 0, -1)]
    for order in (1, -1):
        cache = lm.extend(lm.write(MINE), more[::order])
        reading = lm.read(cache, TEXT * 3, watch="op")
        for row, (ids, op) in enumerate(zip(cache.input_ids, cache.positions("op"), strict=True)):
            expected = stock.run(ids + stock.ids(TEXT * 3))
            close(reading.logits[row], expected.logits[-1])
            close(reading.attention["op"][row], expected.attention[:, :, len(ids) :, op].sum(-1).mean(-1), 1e-5)


def logprob(stock, ids, answer):
    tokens = stock.ids(answer)
    every = stock.plain(ids + tokens).log_softmax(-1)[len(ids) - 1 : -1]
    return every[range(len(tokens)), tokens].sum()


def test_questions_in_one_pass_are_blind_to_each_other(pair):
    lm, stock = pair
    cache = lm.write(MINE[:2])
    queries = [
        [Query(TEXT, [" key", " key and hat", " zebra"]), Query("Box B now", [" contains"])],
        [Query("", ["Box", "Swap the"])],
    ]
    scores = next(lm.score_many([cache], queries))
    asked = [(ids, query) for ids, some in zip(cache.input_ids, queries, strict=True) for query in some]
    for (ids, query), row, top in zip(asked, scores.logprobs, scores.top, strict=True):
        expected = [logprob(stock, ids + stock.ids(query.text), each) for each in query.candidates]
        close(row[: len(expected)], torch.stack(expected), 2e-4)
        assert row[len(expected) :].isneginf().all()
        assert top == stock.plain(ids + stock.ids(query.text))[-1].argmax()


def test_a_whole_word_must_end(lm, stock):
    cache = lm.write(MINE[0])
    scores = next(lm.score_many([cache], [[Query(TEXT, [" key"], whole_word=True)]]))
    ids = cache.input_ids[0] + stock.ids(TEXT)
    starts = [stock.tokenizer.decode([token])[:1] for token in range(len(stock.tokenizer))]
    ends = [not (start.isalnum() or start == "_") for start in starts]
    ending = stock.plain(ids + stock.ids(" key"))[-1].softmax(-1)[ends].sum().log()
    assert ending < -0.05
    close(scores.logprobs[0, 0], logprob(stock, ids, " key") + ending)


def test_a_whole_answer_gets_no_credit_for_a_longer_one(lm):
    cache = lm.write(MINE[0])
    answers = [" key", " key ring", " key ring and", " keys"]
    alone = (
        next(lm.score_many([cache], [[Query(TEXT, [each], whole_word=True) for each in answers]])).logprobs[:, 0].exp()
    )
    together = next(lm.score_many([cache], [[Query(TEXT, answers, whole_word=True)]])).logprobs[0].exp()
    expected = alone - torch.stack([alone[1], alone[2], *torch.zeros(2)])
    torch.testing.assert_close(together, expected, rtol=1e-5, atol=0)
    assert together[0] < 0.9999 * alone[0]


@pytest.mark.parametrize("wrap", [dict, lambda spans: kvlab.chat([{"role": "user", "content": spans}])])
def test_an_allow_list_in_a_write_isolates_spans_inside_a_turn_or_another_span(lm, wrap):
    one, other = (wrap({"lead": "Box", "state": f" {word}", "op": " and Box A"}) for word in ("key", "cup"))
    close(*lm.write([one, other], view=kvlab.only("lead")).values("op"), 1e-6)
    nested = [{"all": {"state": word, "op": " and Box A"}} for word in (" key", " cup")]
    close(*lm.write(nested, view=kvlab.only("op")).values("op"), 1e-6)


def test_a_trailing_space_joins_the_next_word(lm, stock):
    spaced, tight = lm.write({"a": "Box A contains the "}), lm.write({"a": "Box A contains the"})
    close(lm.read(spaced, "key and").logits, lm.read(tight, " key and").logits)
    close(lm.score(tight, " key and ", ["hat"]), lm.score(tight, " key and", [" hat"]))
    close(lm.read(spaced.remove("a"), "key and").logits, lm.read(tight, " key and", hide="a").logits)
    assert lm.extend(spaced, {"b": "key"}).input_ids == lm.write({"a": "Box A contains the ", "b": "key"}).input_ids


def test_variants_share_the_layers_below_their_edit(lm):
    mine, donor = lm.write(MINE), lm.write(DONORS)
    variants = [mine.transplant(donor, "op", layers=layer) for layer in range(tiny.LAYERS)]
    branches = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: branches.append(len(args[0])))
        for layer in lm.model.model.layers
    ]
    readings = lm.read_many(variants, TEXT, watch="op")
    for hook in hooks:
        hook.remove()
    assert branches == [2, 3, 4, 4]
    for variant, reading in zip(variants, readings, strict=True):
        alone = lm.read(variant, TEXT, watch="op")
        close(reading.logits, alone.logits)
        close(reading.attention["op"], alone.attention["op"], 1e-5)


def test_read_many_takes_any_mix_of_caches(lm, monkeypatch):
    monkeypatch.setattr(lm.writer, "tokens_per_call", 2)
    mine, donor = lm.write(MINE), lm.write(DONORS)
    variants = [
        mine,
        mine.under(kvlab.hide("op", layers=2)),
        mine.remove("state", recompute=True),
        donor,
        mine[[2, 0]],
        mine,
    ]
    for variant, reading in zip(variants, lm.read_many(iter(variants), TEXT), strict=True):
        close(reading.logits, lm.read(variant, TEXT).logits)


def test_a_cache_prints_its_spans_and_escapes_them_in_a_notebook(lm):
    cache = lm.write({"a": "Box A <script>🙂", "b": " key\n"})
    assert "Box| A|" in repr(cache) and " key|\\n" in repr(cache) and "🙂" in repr(cache)
    assert "<td>b</td>" in cache._repr_html_() and ">&lt;</code>" in cache._repr_html_()
    assert cache.text("a") == ["Box A <script>🙂"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm, cache: lm.read(cache, TEXT, hide=["stat"]), "Did you mean 'state'.*sink, state, op, note"),
        (lambda lm, cache: lm.read(cache, [TEXT]), "each of the cache's 3 prompts"),
        (lambda lm, cache: lm.read(cache, TEXT, view=kvlab.cut("state", to="op")), "already in the cache"),
        (lambda lm, cache: lm.read(cache, TEXT, view=kvlab.hide("op", heads=[4])), "head 4 is out of range"),
        (lambda lm, cache: lm.read(cache, TEXT, view="op"), "Give a view"),
        (lambda lm, cache: lm.read(cache, TEXT, residuals="op"), "already in the cache"),
        (lambda lm, cache: lm.read(cache.remove("note")), "would undo its edit"),
        (lambda lm, cache: lm.read(cache, " key" * 2048), "context holds 2048"),
        (lambda lm, cache: lm.generate(cache, max_new_tokens=2048), "context holds 2048"),
        (lambda lm, cache: lm.read_many([], TEXT), "nothing to read"),
        (lambda lm, cache: lm.score(cache, TEXT, " key"), "list of texts"),
        (lambda lm, cache: lm.extend(cache, {"op": "Box"}), "already has a span 'op'"),
        (lambda lm, cache: lm.read(cache, hide="note"), "the view hides it"),
        (lambda lm, cache: lm.generate(cache, only="op"), "the view hides it"),
        (lambda lm, cache: lm.read(lm.write({"a": "Box A "}).remove("a[-1]"), "key"), "An edit would be lost"),
        (lambda lm, cache: lm.read(lm.write({"a": "Box A "}), "key", hide="a[-1]"), "is unclear"),
        (lambda lm, cache: lm.write({"a": "\ud83d"}), "U\\+D83D"),
        (lambda lm, cache: kvlab.add_residual("op", torch.full((64,), torch.nan), layers=0), "holds NaN"),
        (lambda lm, cache: lm.write([{"role": "user", "content": "hi"}]), "kvlab.chat"),
        (lambda lm, cache: lm.write([]), "nothing to write"),
        (lambda lm, cache: cache.keys("state"), "makes no single tensor"),
    ],
)
def test_bad_input_names_its_cause(lm, call, message):
    with pytest.raises(KvlabError, match=message):
        call(lm, lm.write(MINE))
