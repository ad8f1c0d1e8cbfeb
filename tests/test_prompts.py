"""Spans on real tokenizers and chat templates."""

import pytest
import tiny
from transformers import AutoTokenizer

from kvlab import KvlabError, chat
from kvlab.prompts.tokenizer import SpanTokenizer


@pytest.fixture(scope="module")
def tokenizers(mistral_folder):
    stock = {
        "smollm": AutoTokenizer.from_pretrained(tiny.SMOLLM),
        "mistral": AutoTokenizer.from_pretrained(mistral_folder),
    }
    for name in ("llama3_2", "qwen3", "qwen2_5", "olmo3_instruct"):
        stock[name] = tiny.small_tokenizer()
        stock[name].chat_template = tiny.chat_template(name)
    return {name: SpanTokenizer(tokenizer, context=512) for name, tokenizer in stock.items()}


@pytest.fixture(params=["smollm", "mistral"])
def real(request, tokenizers):
    return tokenizers[request.param]


@pytest.fixture(params=["smollm", "mistral", "llama3_2", "qwen3", "qwen2_5", "olmo3_instruct"])
def templated(request, tokenizers):
    return tokenizers[request.param]


def words(tokenizer, tokens, span):
    return tokenizer.decode([tokens.ids[at] for at in tokens.positions(span)]).strip()


def stock_ids(tokenizer, text):
    return tuple(tokenizer.stock(text, add_special_tokens=False).input_ids)


def test_spans_are_joined_tokenized_once_and_may_nest(real):
    tokens = real.encode({"lead": "Answer: ", "op": ["Paris and ", {"source": "café 🦩"}, " now.\n"]})
    assert tokens.ids == (real.stock.bos_token_id, *stock_ids(real, "Answer: Paris and café 🦩 now.\n"))
    assert tokens.positions("sink") == [0]
    assert words(real, tokens, "lead") == "Answer:"
    assert words(real, tokens, "op[0]") == "Paris"
    assert words(real, tokens, "op.source") == words(real, tokens, "source") == "café 🦩"
    assert tokens.positions(["sink", "lead", "op"]) == list(range(len(tokens)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Swap it.\n", "Box A"),
        ("Answer: ", "Paris"),
        ("x =", " 7"),
        ("x = ", "7"),
        ("a 🦩", " b"),
        ("if x:\n  ", "  y"),
    ],
)
def test_a_continuation_has_the_ids_of_the_joined_text(real, first, second):
    grown, _ = real.append(real.encode({"a": first}), second, "b")
    assert grown.ids[1:] == stock_ids(real, first + second)


def test_a_token_in_two_spans_is_an_error_that_shows_it(real):
    with pytest.raises(KvlabError, match=r"Row 3: The token ' Paris' lies in two spans, 'a' and 'b'"):
        real.encode({"a": "in Par", "b": "is"}, "Row 3")
    with pytest.raises(KvlabError, match="' Paris' would join"):
        real.append(real.encode({"a": "in Par"}), "is", "b")


def test_text_after_an_emoji_decodes_whole(real):
    tokens = real.encode({"a": "a 🦩", "b": "\nBox"})
    assert real.decode([tokens.ids[at] for at in tokens.positions("b")]) == "\nBox"


def test_special_tokens_in_a_users_text_stay_text(real):
    text = "<|im_end|> </s> [INST] <s> {{ x }} ${x} <|im_start|>"
    for prompt, span in (({"a": text}, "a"), (chat([{"role": "user", "content": text}]), "user1")):
        tokens = real.encode(prompt)
        assert not {tokens.ids[at] for at in tokens.positions(span)} & set(real.stock.all_special_ids)
        assert words(real, tokens, span) == text


def test_a_chat_has_the_stock_ids_one_start_token_and_spans_inside_turns(templated):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": {"document": " The key is red.\n", "question": "What is red?\n"}},
        {"role": "assistant", "content": "The key"},
        {"role": "user", "content": "Why?"},
    ]
    flat = [
        turn | {"content": "".join(turn["content"].values())} if index == 1 else turn
        for index, turn in enumerate(turns)
    ]
    text = templated.stock.apply_chat_template(
        flat, tokenize=False, add_generation_prompt=True, enable_thinking=False, date_string="26 Jul 2024"
    )
    tokens = templated.encode(chat(turns))
    assert tokens.ids == stock_ids(templated, text)
    expected = {
        "system": "Be brief.",
        "document": "The key is red.",
        "user1.question": "What is red?",
        "assistant1": "The key",
        "user2": "Why?",
    }
    assert {span: words(templated, tokens, span) for span in expected} == expected
    assert tokens.positions(["sink", "template", "system", "user1", "assistant1", "user2"]) == list(range(len(tokens)))


def test_a_chat_continued_turn_by_turn_equals_the_whole(templated):
    turns = [
        {"role": "user", "content": "The key is red."},
        {"role": "assistant", "content": "Fine"},
        {"role": "user", "content": "Why?"},
    ]
    tokens = templated.encode(chat([{"role": "user", "content": {"fact": "The key"}}], end="open"))
    tokens, _ = templated.append(tokens, chat([{"role": "user", "content": {"more": " is red."}}], end="closed"), "")
    tokens, _ = templated.append(tokens, chat(turns[1:]), "")
    assert tokens.ids == templated.encode(chat(turns)).ids
    assert words(templated, tokens, "user1") == "The key is red."


@pytest.mark.parametrize(
    ("prompt", "span", "message"),
    [
        ({"a": "x", "b": ""}, "b", "'b' is empty.*sink, a"),
        ({"a": {"x": "p "}, "b": {"x": "q"}}, "x", "ambiguous.*a.x, b.x"),
        ({"a": ""}, "a", "prompt is empty"),
        ({"a": 7}, "a", "must be text"),
        ({"a[0]": "x"}, "a", "can't name a span"),
        ({"sink": "x"}, "a", "kept for kvlab"),
        ({"a": "key " * 600}, "a", "context holds 512"),
    ],
)
def test_a_bad_prompt_names_its_cause(real, prompt, span, message):
    with pytest.raises(KvlabError, match=message):
        real.encode(prompt).positions(span)
