"""Every edit, against the same edit made by hand in a stock cache."""

import gc
import weakref
from itertools import product
from random import Random

import pytest
import torch
from prompts import DONORS, MINE, TEXT
from stock import close, differs, truncated
from tiny import HEAD_DIM, HEADS, HIDDEN, KV_HEADS, LAYERS

import kvlab
from kvlab import Boxes, KvlabError, Query

SHAPE = (LAYERS, KV_HEADS, HEAD_DIM)


def rotation(stock, layer, position):
    """RoPE at one position as a matrix, from the model's own functions."""
    module = stock.model.model.rotary_emb
    kind = [stock.config.layer_types[layer]] if stock.config.model_type == "olmo3" else []
    cos, sin = module(torch.zeros(1), torch.tensor([[position]]), *kind)
    apply = __import__(type(stock.model).__module__, fromlist=["_"]).apply_rotary_pos_emb
    unit = torch.eye(HEAD_DIM)[None, :, None]
    return apply(unit, unit, cos, sin)[1][0, :, 0]


def plain_entry(stock, past, layer, part, position):
    entry = past[layer][part][:, position]
    return entry @ rotation(stock, layer, position).inverse() if part == 0 else entry.clone()


def edit_by_hand(stock, past, positions, layers, heads, parts, change):
    """`change(layer, part, index, entry)` works on [KV heads, head dim], with RoPE undone."""
    for layer, part, (index, position) in product(layers, map("kv".index, parts), enumerate(positions)):
        new = change(layer, part, index, plain_entry(stock, past, layer, part, position))
        new = new @ rotation(stock, layer, position) if part == 0 else new
        past[layer][part][heads, position] = new[heads]


def inside(vector, basis, heads):
    """By least squares, within the chosen heads."""
    columns, result = basis[:, heads].flatten(1).T, torch.zeros_like(vector)
    result[heads] = (columns @ torch.linalg.pinv(columns) @ vector[heads].flatten()).view(len(heads), -1)
    return result


def apply_both(stock, random, kind, cache, donor, span, pasts, hidden):
    """Make one random edit through kvlab, and the same by hand in `pasts` and `hidden`."""
    layers = random.sample(range(LAYERS), random.randint(1, LAYERS))
    heads = sorted(random.sample(range(KV_HEADS), random.randint(1, KV_HEADS)))
    parts = random.choice(["kv", "k", "v"] if kind in ("transplant", "ablate") else ["k", "v"])
    complement, recompute = random.random() < 0.5, random.random() < 0.4
    where = {"layers": layers, "kv_heads": heads, "recompute": recompute}
    direction, basis = torch.randn(SHAPE), torch.randn(LAYERS, 3, KV_HEADS, HEAD_DIM)
    chosen = cache.positions(span)
    given = [stock.run(ids).past for ids in donor.input_ids]
    means = {
        (layer, part): torch.stack(
            [plain_entry(stock, past, layer, part, at) for past, some in zip(pasts, chosen, strict=True) for at in some]
        ).mean(0)
        for layer, part in product(layers if kind == "ablate" else (), (0, 1))
    }

    def change(row, layer, part, index, entry):
        if kind in ("add", "ablate"):
            return entry + 1.5 * direction[layer] if kind == "add" else means[layer, part]
        if kind == "project":
            kept = inside(entry, basis[layer], heads)
            return entry - kept if complement else kept
        theirs = plain_entry(stock, given[row], layer, part, donor.positions(span)[row][index])
        moved = inside(theirs - entry, basis[layer], heads)
        return theirs if kind == "transplant" else theirs - moved if complement else entry + moved

    for row, (ids, positions) in enumerate(zip(cache.input_ids, chosen, strict=True)):
        if kind == "remove":
            readers = [head for head in range(HEADS) if head // (HEADS // KV_HEADS) in heads]
            hidden[row] |= set(product(layers, readers, positions))
        else:
            edit_by_hand(stock, pasts[row], positions, layers, heads, parts, lambda *at, row=row: change(row, *at))
        if recompute and (later := ids[positions[-1] + 1 :]):
            pasts[row] = stock.run(later, truncated(pasts[row], positions[-1] + 1), blocker(hidden[row])).past

    return {
        "transplant": lambda: cache.transplant(donor, span, parts=parts, **where),
        "subspace": lambda: cache.transplant(donor, span, parts=parts, subspace=basis, complement=complement, **where),
        "add": lambda: cache.add(span, direction, strength=1.5, parts=parts, **where),
        "project": lambda: cache.project(span, basis, parts=parts, complement=complement, **where),
        "ablate": lambda: cache.ablate(span, parts=parts, **where),
        "remove": lambda: cache.remove(span, **where),
    }[kind]()


def blocker(edges):
    return (lambda layer, head, i, j: (layer, head, j) in edges) if edges else None


KINDS = ["transplant", "subspace", "add", "project", "ablate", "remove"]


@pytest.mark.parametrize("seed", range(12))
def test_random_edits_compose_as_they_do_by_hand(pair, seed):
    lm, stock = pair
    random = Random(f"{seed} {stock.config.model_type}")
    torch.manual_seed(seed)
    rows = random.randint(1, 4)

    def prompts():
        lengths = {"a": (1, 6), "b": (4, 4), "c": (3, 3), "d": (1, 3)}
        words = [f" {word}" for word in Boxes.VOCABULARY]
        return [
            {name: "".join(random.choices(words, k=random.randint(*n))) for name, n in lengths.items()}
            for _ in range(rows)
        ]

    source, donor = lm.write(prompts()), lm.write(prompts())
    cache, unedited = source, lm.read(source, TEXT).logits
    pasts, hidden = [stock.run(ids).past for ids in cache.input_ids], [set() for _ in range(rows)]
    spans = [random.choice(["b", "b[1:3]", "b[-2:]"]), random.choice(["c", "c[1:]", ["b[-1]", "c[0]"]])]
    for kind, span in zip([KINDS[seed % len(KINDS)], random.choice(KINDS)], spans, strict=True):
        cache = apply_both(stock, random, kind, cache, donor, span, pasts, hidden)
        logits = lm.read(cache, TEXT).logits
        for row in range(rows):
            close(logits[row], stock.run(stock.ids(TEXT), pasts[row], blocker(hidden[row])).logits[-1])
    differs(logits, unedited)
    close(lm.read(cache[::-1], TEXT).logits, logits.flip(0))
    close(lm.read(lm.extend(cache, {"more": "Box A"}), " now contains the").logits, logits)
    assert torch.equal(lm.read(source, TEXT).logits, unedited)


def test_moved_keys_equal_those_of_a_donor_written_at_the_new_position(pair):
    lm, stock = pair
    mine, donor = lm.write(MINE), lm.write(DONORS)
    keys = mine.transplant(donor, "op").keys("op")
    for row, (here, there) in enumerate(zip(mine.positions("op"), donor.positions("op"), strict=True)):
        past = stock.run(donor.input_ids[row], shift=here[0] - there[0]).past
        close(keys[row], torch.stack([layer[0][:, there] for layer in past]))


def test_a_whole_recomputed_transplant_is_the_donor(pair):
    lm, _ = pair
    mine, donor = lm.write(MINE[0]), lm.write(MINE[0] | {"state": DONORS[0]["state"]})
    close(lm.read(mine.transplant(donor, "state", recompute=True), TEXT).logits, lm.read(donor, TEXT).logits)
    differs(lm.read(mine.transplant(donor, "state"), TEXT).logits, lm.read(donor, TEXT).logits)


def test_recomputing_keeps_the_views_and_edits_of_each_write(lm):
    def written(state):
        first = lm.write(
            {"state": state, "op": MINE[0]["op"]}, edits=[kvlab.add_residual("op", torch.ones(HIDDEN), layers=1)]
        )
        return lm.extend(first, {"note": "the key and the hat"}, view=kvlab.window(3))

    mine, donor = written(MINE[0]["state"]), written(DONORS[0]["state"])
    close(lm.read(mine.transplant(donor, "state", recompute=True), TEXT).logits, lm.read(donor, TEXT).logits)


def test_a_b_a_and_self_transplants_change_nothing(pair):
    lm, _ = pair
    mine, donor = lm.write(MINE), lm.write(DONORS)
    unedited = lm.read(mine, TEXT).logits
    a, b = mine.transplant(donor, "op", layers=[1, 2]), mine.ablate("op", recompute=True)
    first, other, again = (lm.read(cache, TEXT).logits for cache in (a, b, a))
    assert torch.equal(first, again)
    differs(first, other)
    assert torch.equal(lm.read(mine.transplant(mine, "op"), TEXT).logits, unedited)


def test_equal_prompts_are_not_shared_where_an_edit_tells_them_apart(lm):
    vectors = torch.stack([torch.zeros(HIDDEN), torch.linspace(-1, 1, HIDDEN)])
    both = lm.read(lm.write([MINE[0]] * 2, edits=[kvlab.add_residual("op", vectors, layers=1)]), TEXT).logits
    for vector, logits in zip(vectors, both, strict=True):
        close(logits, lm.read(lm.write(MINE[0], edits=[kvlab.add_residual("op", vector, layers=1)]), TEXT).logits[0])


def test_one_donor_can_serve_all_and_give_another_span(lm):
    mine, donor = lm.write(MINE), lm.write(DONORS[0])
    edited = mine.transplant(donor, "op[:2]", donor_span="state[-2:]")
    assert torch.equal(edited.values("op[:2]"), donor.values("state[-2:]").expand(3, -1, -1, -1, -1))
    close(edited.keys("op[:2]", rotated=False), donor.keys("state[-2:]", rotated=False).expand(3, -1, -1, -1, -1))
    close(edited.mean("op[:2]", "k")[0], donor.keys("state[-2:]", rotated=False)[0].mean(2))


def test_lists_of_spans_are_paired_name_by_name(lm):
    mine = lm.write({"a": " key hat", "b": " cup map"})
    swapped = mine.transplant(mine, ["a", "b"], donor_span=["b", "a"])
    assert torch.equal(swapped.values("a"), mine.values("b")) and torch.equal(swapped.values("b"), mine.values("a"))
    with pytest.raises(KvlabError, match="'a' has 2 tokens, but the donor's 'a' has 3"):
        mine.transplant(lm.write({"a": " key hat cup", "b": " map"}), ["a", "b"])


@pytest.mark.parametrize("convert", [list, torch.tensor, lambda mask: torch.tensor(mask).numpy()])
def test_masks_and_arrays_mean_what_they_say(lm, convert):
    mine = lm.write(MINE)
    assert mine[convert([False, True, True])].input_ids == mine.input_ids[1:]
    added = mine.add("op", convert(torch.ones(SHAPE).tolist()), layers=convert([False, False, True, False]))
    close((added.values("op") - mine.values("op")).mean((0, 2, 3, 4)), torch.tensor([0.0, 0, 1, 0]))


def test_noise_is_as_long_as_the_transplant_and_points_elsewhere(lm):
    mine, donor = lm.write(MINE), lm.write(DONORS)
    for stored in (kvlab.Cache.keys, kvlab.Cache.values):
        step, noise = (
            stored(edit(donor, "op"), "op") - stored(mine, "op") for edit in (mine.transplant, mine.add_noise)
        )
        close(noise.norm(dim=-1), step.norm(dim=-1))
        assert torch.cosine_similarity(noise.flatten(), step.flatten(), dim=0).abs() < 0.1


@pytest.mark.parametrize("kind", ["add", "replace", "subspace"])
def test_residual_edits_in_a_write_and_in_a_read(pair, kind):
    lm, stock = pair
    torch.manual_seed(0)
    values, basis = torch.randn(3, 2, HIDDEN), torch.randn(2, HIDDEN)
    edit = {
        "add": kvlab.add_residual("op[-2:]", values, layers=[1, 2], strength=2),
        "replace": kvlab.set_residual("op[-2:]", values, layers=[1, 2]),
        "subspace": kvlab.set_residual("op[-2:]", values, layers=[1, 2], subspace=basis),
    }[kind]
    cache = lm.write(MINE, edits=[edit])
    start = lm.write([{"state": prompt["state"]} for prompt in MINE])
    rest = [{"op": prompt["op"], "note": prompt["note"], "ask": TEXT} for prompt in MINE]
    written, (_, read) = lm.read(cache, TEXT), lm.read_many([start, start.under(edit)], rest)
    for row, positions in enumerate(cache.positions("op[-2:]")):

        def residual(layer, at, state, row=row, positions=positions):
            if layer not in (1, 2) or at not in positions:
                return state
            value = values[row, positions.index(at)]
            moved = torch.linalg.pinv(basis) @ basis @ (value - state)
            return {"add": state + 2 * value, "replace": value, "subspace": state + moved}[kind]

        expected = stock.run(cache.input_ids[row] + stock.ids(TEXT), residual=residual).logits[-1]
        close(written.logits[row], expected)
        close(read.logits[row], expected)


def test_the_gradient_estimate_is_the_slope_of_the_exact_effect(lm):
    mine, queries = lm.write(MINE), [[Query(TEXT, [" key", " hat"])]] * 3
    torch.manual_seed(0)
    direction = torch.randn(SHAPE)
    for parts in "kv":
        up, down = (mine.add("op[-1]", direction, strength=step, layers=2, parts=parts) for step in (0.01, -0.01))
        after, before = (scores.logprobs[:, 0] - scores.logprobs[:, 1] for scores in lm.score_many([up, down], queries))
        estimate = lm.estimate(mine, up, queries)
        assert estimate.count_nonzero() == 3
        at = [positions[-1] for positions in mine.positions("op")]
        torch.testing.assert_close(estimate[range(3), 2, at], (after - before) / 2, rtol=0.02, atol=3e-6)


def test_variants_share_their_entries_and_nothing_outlives_its_cache(lm):
    gc.disable()
    try:
        mine, donor = lm.write(MINE), lm.write(DONORS)
        variant = mine.transplant(donor, "op").remove("state")
        assert variant.entries is mine.entries
        readings = lm.read_many([mine, variant], TEXT, watch="op")
        alive = [weakref.ref(cache.entries[0].keys) for cache in (mine, donor)]
        del mine, donor, variant
        assert len(readings) == 2 and [each() for each in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda mine, donor: mine.transplant(donor, "state"),
            "Prompt 1: The span 'state' has 7 tokens, but the donor's",
        ),
        (lambda mine, donor: mine.transplant(donor[:2], "op"), "one donor each"),
        (lambda mine, donor: mine.transplant(donor, "op", layers=[4]), "layer 4 is out of range"),
        (lambda mine, donor: mine.transplant(donor, "op", layers=-1), "layer -1 is out of range"),
        (lambda mine, donor: mine.transplant(donor, "op", layers=range(2, 2)), "holds no layer"),
        (lambda mine, donor: mine.transplant(donor, "op", kv_heads=[]), "holds no KV head"),
        (lambda mine, donor: mine.transplant(donor, "op", kv_heads=[2]), "KV head 2 is out of range"),
        (lambda mine, donor: mine.transplant(donor, "op", parts="q"), "Choose from: kv, k, v"),
        (lambda mine, donor: mine.transplant(donor, "op", complement=True), "needs a subspace"),
        (lambda mine, donor: mine.remove([]), "holds no token"),
        (lambda mine, donor: mine.remove("op[40]"), "selects no token"),
        (lambda mine, donor: mine.remove("op[2:2]"), "selects no token"),
        (lambda mine, donor: mine.remove(["state", "note"], recompute=True), "has gaps"),
        (lambda mine, donor: mine.remove("op").remove("state", recompute=True), "would undo an edit"),
        (lambda mine, donor: mine.add("op", torch.ones(HEAD_DIM)), r"here \[4, 2, 16\]"),
        (lambda mine, donor: mine.add("op", torch.ones(SHAPE), parts="kv"), "different spaces"),
        (lambda mine, donor: mine.project("op", torch.zeros(SHAPE)), "subspace is empty"),
        (lambda mine, donor: mine[0].ablate("op[0]"), "mean of one token"),
    ],
)
def test_a_bad_edit_is_refused_at_once(lm, edit, message):
    with pytest.raises(KvlabError, match=message):
        edit(lm.write(MINE), lm.write(DONORS))


def test_caches_of_two_models_do_not_mix(lm, pair_of):
    other = pair_of("mistral")[0].write(MINE)
    for call in (lambda: lm.read(other, TEXT), lambda: lm.write(MINE).transplant(other, "op")):
        with pytest.raises(KvlabError, match="this model's"):
            call()
