"""What the workloads share: the models, the sizes, and a task whose prompts can be of any length."""

from dataclasses import dataclass
from functools import cached_property
from random import Random

import torch
from timing import KVLAB
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvlab

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"small": (1, 1), "many": (10, 1), "long": (1, 10)}  # times the examples, and times their length
OP = "Swap the contents of Box A and Box B.\n"
WORDS = tuple(f" {word}" for word in kvlab.Boxes.VOCABULARY)


class Shelves(kvlab.Task):
    """Seven tokens a line. All prompts have one length, which spares the plain scripts any padding."""

    def __init__(self, count, lines, **settings):
        super().__init__(instruction="Keep track of which object is in which box.", **settings)
        self.count, self.lines = count, lines

    def make_examples(self, split):
        return [self.example(Random(f"{self.seed} {split} {index}"), f"{split} {index}") for index in range(self.count)]

    def example(self, random, name):
        boxes = random.sample("AB", 2) + random.choices("CDEFGH", k=self.lines - 2)
        random.shuffle(boxes)
        own, other = ([random.choice(words) for _ in boxes] for words in (WORDS[:8], WORDS[8:]))
        mine, donor = (
            {
                "state": "".join(f"Box {box} contains the{word}.\n" for box, word in zip(boxes, words, strict=True)),
                "op": OP,
            }
            for words in (own, other)
        )
        questions = tuple(
            kvlab.Question(f"Box {box} now contains the", own[at], "all", WORDS, other[at])
            for box, at in zip("AB", map(boxes.index, "BA"), strict=True)
        )
        return kvlab.Example(name, mine, questions, donor)


@dataclass(frozen=True)
class Rig:
    name: str
    dtype: str
    quantization: str = "none"

    @cached_property
    def lm(self):
        return kvlab.load(self.name, dtype=self.dtype, quantization=self.quantization)

    @cached_property
    def model(self):
        return self.stock()

    def stock(self, **settings):
        if self.quantization == "nf4":
            packing = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": self.lm.dtype}
            settings["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **packing)
        model = AutoModelForCausalLM.from_pretrained(
            self.name, dtype=self.lm.dtype, device_map=self.lm.device, **settings
        )
        return model.eval().requires_grad_(False)

    def ids(self, task, spans):
        """Made outside the plain scripts' time. kvlab tokenizes within its own."""
        prompts = [self.lm.blueprint.tokenizer.encode(task.prompt(each)) for each in spans]
        return torch.tensor([prompt.ids for prompt in prompts], device=self.lm.device), prompts[0].spans

    def tokens(self, texts):
        return torch.tensor(self.lm.tokenizer(list(texts), add_special_tokens=False).input_ids, device=self.lm.device)

    def assert_close(self, outputs):
        """Half precision can only agree on the whole."""
        ours = outputs[KVLAB].float().cpu()
        for name, output in outputs.items():
            gap = output.float().cpu() - ours
            assert gap.abs().max() < 2e-3 if self.lm.dtype == torch.float32 else gap.norm() < 0.15 * ours.norm(), name
