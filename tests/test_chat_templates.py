"""Scored answers and reasoning, against the real chat templates that trl ships."""

import pytest
import tiny
from scripted import INPUTS, load_scripted_model

import kvlab
from kvlab import Query, chat
from kvlab.engine.trees import grow_tree
from kvlab.prompts.tokenizer import SpanTokenizer

USER_TURN = {"role": "user", "content": "Mira lives in Rome.\nWhere?"}


class CityTask(kvlab.Task):
    def __init__(self, answer_prefix):
        super().__init__(chat=True)
        self.question = kvlab.Question("Where?", " Rome", "all", (" Rome", " Oslo"), None, answer_prefix)

    def make_examples(self, split):
        return [kvlab.Example("city", {"op": "Mira lives in Rome.\n"}, (self.question,))]


def build_tokenizer(template_name):
    stock = tiny.small_tokenizer()
    stock.chat_template = tiny.chat_template(template_name)
    return SpanTokenizer(stock, 4096)


def decode_scored_text(tokenizer, prompt, query):
    """Return the text before the first candidate's scored tokens, and those tokens' text."""
    tree = grow_tree(tokenizer, tokenizer.encode(prompt), [query], whole=True)
    targets = [(node, token) for _, candidate, node, token in tree.targets if candidate == 0 and token >= 0]
    return tokenizer.decode(tree.ids[: targets[0][0] + 1]), tokenizer.decode([token for _, token in targets])


def decode_task_text(tokenizer, task):
    (example, *_), _ = task.held_out("test", [], False)[::-1]
    question = example.questions[0]
    return decode_scored_text(tokenizer, task.prompt(example.spans), task.query(question, [question.answer]))


def test_model_that_answers_as_mistral_does_scores_one(mistral_folder):
    stock = kvlab.load(mistral_folder).tokenizer
    ids = stock.apply_chat_template([USER_TURN, {"role": "assistant", "content": "Rome"}], return_dict=False)
    lm = load_scripted_model(mistral_folder, ids[-3:])
    task = kvlab.FileTask(INPUTS / "cities.csv", ["fact"], chat=True)
    assert kvlab.Recovery(views=["open"]).run(lm, task).examples.accuracy.all()
    assert decode_task_text(lm.blueprint.tokenizer, task)[1] == " Rome"
    assert lm.score(lm.write(chat([USER_TURN])), "", ["Rome", " Rome"]).min() > -3


@pytest.mark.parametrize("name", ["smollm2", "mistral_7b_v0_3", "llama3_2", "qwen3", "qwen3_thinking_2507"])
@pytest.mark.parametrize("prefix", ["", "She lives in"])
def test_custom_chat_task_scores_the_template_text_of_the_whole_dialogue(name, prefix):
    tokenizer = build_tokenizer(name)
    turns = [USER_TURN, {"role": "assistant", "content": f"{prefix} Rome".strip()}]
    expected = tokenizer.stock.apply_chat_template(
        turns, tokenize=False, enable_thinking=False, date_string="26 Jul 2024"
    )
    text = "".join(decode_task_text(tokenizer, CityTask(prefix)))
    assert text.endswith(expected[: expected.rindex("Rome") + len("Rome")])


@pytest.mark.parametrize("name", ["olmo3_think", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_answer_is_scored_after_the_thinking_block_closes(name):
    tokenizer = build_tokenizer(name)
    tasks = [CityTask(""), CityTask("She lives in"), kvlab.FileTask(INPUTS / "cities.csv", ["fact"], chat=True)]
    texts = [decode_task_text(tokenizer, task)[0] for task in [*tasks, kvlab.Boxes(test_size=1, chat=True)]]
    texts.append(decode_scored_text(tokenizer, chat([USER_TURN]), Query("", ["Rome"]))[0])
    for text in texts:
        assert text[text.rindex("<think>") :].startswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "olmo3_think", "smollm2"])
@pytest.mark.parametrize("turn_count", [2, 3, 4])
@pytest.mark.parametrize(
    "reply",
    [
        {"content": "<think>\nShe is Roman.\n</think>\n\nRome."},
        {"content": "<think>She is Roman.</think>Rome."},
        {"content": "She is Roman.\n</think>\nRome."},
        {"content": "Rome.", "reasoning_content": "She is Roman."},
    ],
)
def test_chat_with_reasoning_equals_the_template(name, turn_count, reply):
    tokenizer = build_tokenizer(name)
    turns = ([USER_TURN, {"role": "assistant", **reply}] * 2)[:turn_count]
    expected = tokenizer.stock.apply_chat_template(
        turns, tokenize=False, enable_thinking=False, add_generation_prompt=turn_count == 3
    )
    tokens = tokenizer.encode(chat(turns))
    assert tokenizer.decode(tokens.ids).removesuffix(expected) in ("", tokenizer.stock.bos_token)
    assert tokenizer.decode([tokens.ids[index] for index in tokens.positions("assistant1")]).endswith("Rome.")


@pytest.mark.parametrize("name", ["smollm3", "gptoss"])
def test_template_date_is_fixed(name):
    tokenizer = build_tokenizer(name)
    text = tokenizer.decode(tokenizer.encode(chat([USER_TURN])).ids)
    assert "26 July 2024" in text or "2024-07-26" in text


def test_join_error_shows_special_tokens_by_name():
    tokenizer = build_tokenizer("smollm2")
    with pytest.raises(kvlab.KvlabError, match="would join") as error:
        tokenizer.append(tokenizer.encode({"a": " ke"}), "y", "b")
    assert "<|im_start|> ke" in str(error.value)
