"""The conversation runner and GAR, against stock transformers on whole transcripts."""

import json
from functools import cache

import pytest
import tiny
import torch
from stock import Stock, close, differs

import kvlab
from kvlab.analysis.metrics import matching
from kvlab.engine import attention

SYSTEMS = [{"lead": "Be brief. ", "goal": "Box A contains the key."}, {"lead": "Hi. ", "goal": "The hat is in Box B."}]
SAID = ["Swap Box A and Box B.", "What now?", "And the cup, then?"]
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def templated(tmp_path_factory, mistral_folder):
    @cache
    def load(name):
        folder = mistral_folder
        if name != "mistral":
            tokenizer = tiny.small_tokenizer()
            tokenizer.chat_template = NO_SYSTEM if name == "no_system" else tiny.chat_template(name)
            folder = tiny.save_model(tmp_path_factory.mktemp(name), "llama", tokenizer)
        return kvlab.load(folder, dtype="float32", device="cpu"), Stock(folder)

    return load


def talk_through(lm, view=None, **settings):
    talks = [kvlab.Conversation.start(lm, SYSTEMS, view=view)]
    for text in SAID:
        talks.append(talks[-1].reply(text, max_new_tokens=6, temperature=1.0, **settings))
    return talks[1:]


def assert_equals_one_pass(cache_, stock, blocked=None):
    for row, ids in enumerate(cache_.input_ids):
        for ours, (keys, values) in zip(cache_.entries, stock.run(ids, blocked=blocked).past, strict=True):
            close(ours.keys[row, :, : len(ids)], keys)
            close(ours.values[row, :, : len(ids)], values)


def test_the_turn_by_turn_cache_equals_a_single_pass(pair):
    lm, stock = pair
    last = talk_through(lm)[-1]
    assert_equals_one_pass(last.cache, stock)
    assert_equals_one_pass(last.history, stock)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen2_5", "mistral", "no_system"])
def test_each_reply_is_given_what_the_template_spells_for_that_turn(templated, name):
    lm, stock = templated(name)
    talks = talk_through(lm)
    for row, system in enumerate(SYSTEMS):
        text, messages = "".join(system.values()), []
        for said, talk in zip(SAID, talks, strict=True):
            if messages or name not in ("mistral", "no_system"):
                messages += [{"role": "system", "content": text}] * (not messages) + [{"role": "user", "content": said}]
            else:
                messages.append({"role": "user", "content": f"{text}\n\n{said}"})
            spelled = stock.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            before = talk.cache.input_ids[row][: talk.reply_positions.positions[row][0]]
            assert before == stock.ids(spelled)
            messages.append({"role": "assistant", "content": talk.replies[row].strip()})
    assert_equals_one_pass(talks[-1].cache, stock)


def test_a_view_holds_through_every_turn_and_rewrite(templated):
    lm, stock = templated("qwen3")
    last = talk_through(lm, kvlab.window(12))[-1]
    assert_equals_one_pass(last.history, stock, lambda layer, head, i, j: j > 0 and i - j >= 12)


def test_a_window_on_one_span_leaves_the_rest_visible(lm, stock):
    cache_ = lm.write(kvlab.chat([{"role": "system", "content": SYSTEMS[0]}]), view=kvlab.window(3, span="goal"))
    goal = cache_.positions("goal")[0]
    assert_equals_one_pass(cache_, stock, lambda layer, head, i, j: j in goal and i - j >= 3)


def test_attention_is_watched_while_a_reply_is_sampled(pair):
    lm, stock = pair
    last = talk_through(lm, watch="goal")[-1]
    for row, (ids, goal) in enumerate(zip(last.cache.input_ids, last.cache.positions("goal"), strict=True)):
        weights = stock.run(ids).attention[:, :, last.reply_positions.positions[row]]
        close(last.attention["goal"][row], weights[..., goal].sum(-1).mean(-1), 1e-5)


def test_a_conversation_branches_and_samples_alike_in_any_batch(lm):
    both, alone = (kvlab.Conversation.start(lm, systems) for systems in (SYSTEMS, SYSTEMS[1:]))
    first, other, again = (both.reply("Well?", temperature=1.0, seed=seed).replies for seed in ([5, 7], [6, 8], [5, 7]))
    assert first == again and first[1] != other[1]
    assert alone.reply("Well?", temperature=1.0, seed=[7]).replies == first[1:]


def test_attention_in_parts_and_on_folded_heads_is_plain_attention(monkeypatch):
    monkeypatch.setattr(attention, "_CPU_COPY", 2 * 2 * 9 * 8)
    torch.manual_seed(0)
    keys, values, members = torch.randn(5, 2, 9, 8).bfloat16(), torch.randn(5, 2, 9, 8).bfloat16(), torch.rand(5, 9, 11)
    for tokens, mask_heads in [(1, 1), (1, 6), (3, 6)]:
        query, mask = torch.randn(5, 6, tokens, 8).bfloat16(), torch.randn(5, mask_heads, tokens, 9).bfloat16()
        wide_keys, wide_values = (part.float().repeat_interleave(3, dim=1) for part in (keys, values))
        weights = (query.float() @ wide_keys.mT * 0.3 + mask).softmax(-1)
        watched, mass = attention.attend_watching(query, keys, values, members > 0.5, mask, 0.3, 9)
        for output in (watched, attention.attend(query, keys, values, mask, 0.3, 9)):
            close(output.float(), weights @ wide_values, 1e-2)
        close(mass, weights @ (members > 0.5).float()[:, None], 1e-5)


def transcript(turns, system="Be brief. Box A contains the key."):
    pairs = [(f"Swap Box {'A' * number}?", f"Box B contains the hat{'!' * number}") for number in range(1, turns + 1)]
    messages = [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]  # noqa: B905
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def located(stock, messages, goal):
    """The ids, the goal's positions and each reply's, from the stock tokenizer's offsets."""
    text = stock.tokenizer.apply_chat_template(messages, tokenize=False)
    encoded = stock.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)

    def positions(part):
        start = text.index(part)
        return [at for at, (a, b) in enumerate(encoded.offset_mapping) if b > start and a < start + len(part)]

    replies = [positions(turn["content"] + "<")[:-1] for turn in messages if turn["role"] == "assistant"]
    return encoded.input_ids, positions(goal), replies


@pytest.mark.parametrize("goal", [None, "ontains the ke"])
def test_gar_equals_stock_eager_attention(pair, goal):
    lm, stock = pair
    records = [transcript(3), transcript(2, "The hat? Box C contains the key.")]
    result = kvlab.Gar(goal=goal).run(lm, kvlab.FileTask(records))
    for number, record in enumerate(records, 1):
        ids, tokens, replies = located(stock, record["messages"], goal or record["messages"][0]["content"])
        weights = stock.run(ids).attention[..., tokens].sum(-1)
        rows = [row for row in matching(result.rows, example=f"Record {number}") if "gar" in row]
        for row, reply in zip(rows, replies, strict=True):
            close(torch.tensor(row["gar_by_head"]), weights[:, :, reply].mean(-1), 1e-5)
            assert row["gar"] == pytest.approx(float(weights[:, :, reply].mean()), abs=1e-5)
            assert row["uniform_gar"] == pytest.approx(sum(len(tokens) / (at + 1) for at in reply) / len(reply))
    assert [row["n"] for row in matching(result.metrics, metric="gar")] == [2, 2, 1]
    first = [row["gar_by_head"] for row in matching(result.rows, turn=1)]
    cell = matching(result.metrics, metric="layer_gar", turn=1, layer=2)[0]
    assert cell["value"] == pytest.approx(float(torch.tensor(first)[:, 2].mean()), abs=1e-5)


@pytest.mark.parametrize("closure", ["window", "window_sink", "goal"])
def test_gar_is_exactly_zero_from_the_predicted_turn_and_above_it_before(lm, stock, closure):
    record = transcript(4)
    _, goal, replies = located(stock, record["messages"], record["messages"][0]["content"])
    edge = replies[2][0] - goal[-1]
    for window, turn in [(edge, 3), (edge + 1, 4)]:
        result = kvlab.Gar(window=window, closure=closure).run(lm, kvlab.Transcripts([record]))
        assert matching(result.metrics, metric="crossover_turn", by="tokens")[0]["value"] == turn
        assert [row["gar"] > 0 for row in result.rows if "gar" in row] == [number < turn for number in (1, 2, 3, 4)]
        assert result.rows[3]["gar"] == 0 and f"at turn {turn}." in result.findings[1]


@pytest.mark.parametrize("closure", ["none", "window", "window_sink", "goal"])
def test_a_model_that_attends_evenly_has_the_uniform_value(folder_of, closure):
    lm = kvlab.load(folder_of("llama"), dtype="float32", device="cpu")
    for layer in lm.model.model.layers:
        layer.self_attn.q_proj.weight.zero_()
    rows = kvlab.Gar(window=90, closure=closure).run(lm, kvlab.Transcripts([transcript(4)])).rows[:4]
    assert [row["gar"] for row in rows] == pytest.approx([row["uniform_gar"] for row in rows], abs=1e-6)
    assert rows[0]["gar"] > rows[1]["gar"] > 0


def test_the_goal_stays_in_the_first_turn_where_a_template_would_move_it(templated):
    lm, _ = templated("mistral")
    system, user, *rest = transcript(2)["messages"]
    merged = {"messages": [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]}
    moved, named = (
        [row["gar"] for row in kvlab.Gar().run(lm, kvlab.Transcripts([record])).rows[:2]]
        for record in (transcript(2), merged | {"goal": system["content"]})
    )
    assert moved == named
    differs(torch.tensor(moved[:1]), torch.tensor(moved[1:]))


def test_past_thinking_is_dropped_as_the_template_drops_it_and_all_opening_system_text_is_the_goal(templated):
    lm, stock = templated("qwen3")
    system, user, reply, *rest = transcript(2)["messages"]
    messages = [system, system, user, reply | {"content": f"<think>\nHm.\n</think>\n\n{reply['content']}"}, *rest]
    result = kvlab.Gar().run(lm, kvlab.Transcripts([{"messages": messages}]))
    assert "".join(result.prompt.tokens) == stock.tokenizer.apply_chat_template(messages, tokenize=False)
    assert result.prompt.spans.count("goal") == 2 * len(stock.ids(system["content"]))


def test_transcripts_as_chat_apis_save_them_give_the_clean_files_result(lm, tmp_path):
    clean = transcript(2)
    messages = [
        {
            "Role": turn["role"].replace("system", "developer").title(),
            "content": [{"type": "text", "text": f"{turn['content']}\r\n"}],
        }
        for turn in clean["messages"]
    ]
    lines = [{"id": 7, "Messages": messages}, {"messages": clean["messages"][:2]}]
    path = tmp_path / "chats.JSONL"
    path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8")
    saved, expected = (kvlab.Gar().run(lm, kvlab.FileTask(source)).metrics for source in (path, [clean]))
    assert str(kvlab.FileTask(path)) == "Transcripts(seed=0)"
    assert saved[:-1] == expected and (saved[-1]["reason"], saved[-1]["value"]) == ("with no reply", 1)


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"conversations": []}, {}, "Record 1: a transcript needs 'messages'.*has: conversations"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, {}, "message 1: a turn needs 'role' and 'content'"),
        ({"messages": [{"role": "tool", "content": "4"}]}, {}, "no role 'tool'"),
        ({"messages": [{"role": "user", "content": [{"image_url": "x"}]}]}, {}, "only text can be read"),
        (transcript(1, ""), {}, "Record 1: It begins with no system message"),
        (transcript(1), {"goal": "be Brief"}, "the goal 'be Brief' is in no turn"),
        (transcript(1), {"goal": "the hat"}, "No reply follows the goal"),
        (transcript(1), {"closure": "other_span"}, "no closure 'other_span'"),
        (transcript(60), {}, "Record 1: The prompt needs .* context holds 2048"),
    ],
)
def test_bad_transcripts_are_refused_by_cause(lm, record, settings, message):
    with pytest.raises(kvlab.KvlabError, match=message):
        kvlab.Gar(**settings).run(lm, kvlab.FileTask([record]))
