from collections import Counter

import pytest
import torch
from prompts import DONORS, MINE, TEXT
from stock import close
from tiny import HEAD_DIM, HIDDEN, KV_HEADS, LAYERS

import kvlab


def stock_generate(stock, ids, count, **settings):
    inputs = torch.tensor([ids])
    output = stock.model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, **settings)
    return output[0, len(ids) :].tolist()


def greedy_by_hand(stock, past, text, count, **hooks):
    ids, generated = stock.ids(text), []
    while len(generated) < count:
        step = stock.run(ids, past, **hooks)
        past, ids = step.past, [int(step.logits[-1].argmax())]
        generated += ids
    return stock.tokenizer.decode(generated).split(stock.tokenizer.eos_token)[0]


@pytest.mark.parametrize("text", [TEXT, ""])
def test_greedy_generation_equals_stock_generate(pair, text):
    lm, stock = pair
    cache = lm.write(MINE)
    expected = [stock_generate(stock, ids + stock.ids(text), 12) for ids in cache.input_ids]
    assert lm.generate(cache, text, max_new_tokens=12) == [
        stock.tokenizer.decode([token for token in ids if token != stock.tokenizer.eos_token_id]) for ids in expected
    ]


def test_each_prompt_stops_at_its_own_stop_token_and_a_grown_cache_holds_the_rest(lm, stock, monkeypatch):
    cache = lm.write(MINE)
    free = [stock_generate(stock, ids, 8) for ids in cache.input_ids]
    monkeypatch.setattr(lm.model.generation_config, "eos_token_id", [free[0][3]])
    kept = [ids[: ids.index(free[0][3])] if free[0][3] in ids else ids for ids in free]
    assert len({len(ids) for ids in kept}) > 1
    grown = lm.grow(cache, "reply", max_new_tokens=8)
    assert grown.input_ids == [before + after for before, after in zip(cache.input_ids, kept, strict=True)]
    assert grown.text("reply") == lm.generate(cache, max_new_tokens=8)
    for ids, logits in zip(grown.input_ids, lm.read(grown, "\n").logits, strict=True):
        close(logits, stock.plain(ids + stock.ids("\n"))[-1])


def test_generation_from_an_edited_cache_under_a_view_with_a_residual_edit(pair):
    lm, stock = pair
    mine, donor = lm.write(MINE[0]), lm.write(DONORS[0])
    at, past = mine.prompts[0].spans, stock.run(mine.input_ids[0]).past
    for own, theirs in zip(past, stock.run(donor.input_ids[0]).past, strict=True):
        own[1][:, at["op"]] = theirs[1][:, at["op"]]
    direction = torch.linspace(-1, 1, HIDDEN)
    expected = greedy_by_hand(
        stock,
        past,
        TEXT,
        6,
        blocked=lambda layer, head, i, j: j in at["note"] or (j > 0 and i - j >= 14),
        residual=lambda layer, position, state: state + direction * (layer == 2),
    )
    conditions = {"view": kvlab.window(14), "hide": "note", "edits": [kvlab.add_residual(None, direction, layers=2)]}
    assert lm.generate(mine.transplant(donor, "op", parts="v"), TEXT, max_new_tokens=6, **conditions) == [expected]


def test_an_ongoing_edit_also_changes_each_new_token(pair):
    lm, stock = pair
    torch.manual_seed(0)
    mine, direction = lm.write(MINE[0]), 2 * torch.randn(LAYERS, KV_HEADS, HEAD_DIM)
    past = stock.run(mine.input_ids[0]).past
    past[1][1][:, mine.positions("op")[0]] += direction[1][:, None]
    hook = stock.layers[1].self_attn.v_proj.register_forward_hook(lambda _, args, out: out + direction[1].flatten())
    expected, logits = greedy_by_hand(stock, past, TEXT, 6), stock.run(stock.ids(TEXT), past).logits[-1]
    hook.remove()
    edited = mine.add("op", direction, layers=1, ongoing=True)
    assert lm.generate(edited, TEXT, max_new_tokens=6) == [expected]
    close(lm.read(edited, TEXT).logits[0], logits)


def test_sampling_follows_the_tempered_distribution_and_its_seed(lm, stock):
    cache = lm.write(MINE[0])
    top = (stock.plain(cache.input_ids[0])[-1] / 0.3).topk(3)
    many = cache[[0] * 1500]
    drawn = Counter(ids[-1] for ids in lm.grow(many, "reply", max_new_tokens=1, temperature=0.3, top_k=3).input_ids)
    close(torch.tensor([drawn[token] / 1500 for token in top.indices.tolist()]), top.values.softmax(-1), 0.04)
    one, same, other = (lm.generate(many[:4], TEXT, max_new_tokens=5, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert one == same != other
    assert lm.generate(cache, max_new_tokens=5, temperature=1, top_p=1e-6) == lm.generate(cache, max_new_tokens=5)
