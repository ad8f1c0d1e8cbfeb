"""Race kvlab against plain scripts or hook libraries. A line gives seconds, time over kvlab's, and working memory."""

import argparse
import logging
import warnings
from functools import cache, partial
from importlib import import_module
from tempfile import TemporaryDirectory

import conversation
import reading
import sweeps
import torch
import training
import transformers
from rig import SIZES, SMOLLM, Rig

SWEEPS = ("layers", "map", "steering", "knockout")
TRAINING = {"isolation": training.isolation, "running_state": training.running_state, "matmul": training.matmul_share}
WORKLOADS = {
    **TRAINING,
    "views": reading.views,
    **{name: partial(sweeps.run, name) for name in SWEEPS},
    "generation": reading.generation,
    "conversation": conversation.run,
}
SHAPES = {
    "mistral7b": {},  # the config's defaults
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 32, "num_attention_heads": 8},
}


def random_model(shape, folder):
    """Mistral's shape with SmolLM2's tokenizer, whose vocabulary is half as large again."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    config = transformers.MistralConfig(vocab_size=len(tokenizer), sliding_window=None, **SHAPES[shape])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def configure_libraries():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "CUDA graphs are disabled")
    torch.backends.cuda.enable_cudnn_sdp(False)  # compiled anew for each shape, it slows the plain scripts too


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all of: {', '.join(WORKLOADS)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, help="by default 3 at the small size, and 1 at the others")
    parser.add_argument("--peers", action="store_true", help="race the sweeps against the hook libraries")
    parser.add_argument("--model", default=SMOLLM, help="one with the tokenizer of SmolLM2")
    parser.add_argument("--random", choices=SHAPES, help="a model of this shape with random weights")
    parser.add_argument("--dtype", help="by default the hardware's for training, and float32 for the rest")
    parser.add_argument("--quantization", default="none", choices=["none", "nf4"])
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(SWEEPS if options.peers else WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()} here")
    configure_libraries()

    extra = {"peers": import_module("peers")} if options.peers else {}
    with TemporaryDirectory() as folder:
        rig_of = cache(partial(Rig, random_model(options.random, folder) if options.random else options.model))
        for name in options.workloads or (SWEEPS if options.peers else WORKLOADS):
            rig = rig_of(options.dtype or ("auto" if name in TRAINING else "float32"), options.quantization)
            place = (
                torch.cuda.get_device_name() if rig.lm.device.type == "cuda" else f"{torch.get_num_threads()} threads"
            )
            for size in options.sizes:
                print(f"{name}, {size}: {rig.lm.dtype}, quantization {rig.quantization}, {place}", flush=True)
                WORKLOADS[name](rig, *SIZES[size], options.rounds or (3 if size == "small" else 1), **extra)


if __name__ == "__main__":
    main()
