"""Small files in the published formats of ToMi and GSM8K, with stories and problems of our own."""

import json
from itertools import permutations

CONTAINERS = ["red_jar", "red_tin", "red_sack", "red_case"]


def story(first, second, thing):
    lines = [
        "Ada entered the shed.",
        f"The {thing} is in the {first}.",
        "Ben likes the shed",
        f"Ada moved the {thing} to the {second}.",
        "Ben entered the shed.",
    ]
    asked = {
        f"Where was the {thing} at the beginning?": first,
        f"Where is the {thing} really?": second,
        f"Where will Ada look for the {thing}?": second,
        f"Where does Ada think that Ben searches for the {thing}?": first,
    }
    told = "".join(f"{number} {line}\n" for number, line in enumerate(lines, 1))
    return "".join(f"{told}6 {question}\t{answer}\t1\n" for question, answer in asked.items())


def problem(bags, each):
    total = bags * each
    steps = [
        f"There are {bags} * {each} = <<{bags}*{each}={total}>>{total} nuts.",
        f"Half of them is {total} / 2 = <<{total}/2={total // 2}>>{total // 2}.",
        f"#### {total // 2}",
    ]
    return {"question": f"Ada has {bags} bags of {each} nuts. How many are half?", "answer": "\n".join(steps)}


def write_tomi(folder):
    for split, things in {"train": ["plum", "pear", "fig", "nut"], "test": ["lime"]}.items():
        stories = [story(*pair, thing) for thing in things for pair in permutations(CONTAINERS, 2)]
        (folder / f"fb_all_{split}.txt").write_text("".join(stories))
    return folder


def write_gsm8k(folder):
    for split, bags in {"train": range(3, 43), "test": range(50, 56)}.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(problem(count, 44)) + "\n" for count in bags))
    return folder
