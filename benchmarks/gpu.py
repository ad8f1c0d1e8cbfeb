"""Compare kvlab with plain scripts on a GPU, on a Mistral-7B-shaped model with random weights."""

import argparse
import gc
import time
from functools import partial
from tempfile import TemporaryDirectory

import decoding
import reading
import sweeps
import torch
import training
from bench import SWEEPS, configure_libraries, random_model
from rig import Rig

_isolation = partial(training.isolation, with_paper_recipe=False)
# Each workload's name, function, multipliers of the small size's example count and length, and round count.
BFLOAT16_WORKLOADS = [
    *((f"{name}, small", partial(sweeps.run, name), 1, 1, 7) for name in SWEEPS),
    *((f"{name}, full", partial(sweeps.run, name), 8, 1, 3) for name in ("layers", "steering", "knockout")),
    ("map, full", partial(sweeps.run, "full_map"), 8, 1, 1),
    ("views, small", reading.views, 1, 1, 5),
    ("views, full", reading.views, 32, 1, 3),
    ("generation, small", reading.generation, 1, 1, 3),
    ("decoding, small", decoding.run, 1, 1, 3),
    ("decoding, full", decoding.run, 24, 80, 3),
    ("isolation, small", _isolation, 1, 1, 3),
    ("isolation, full", _isolation, 32, 1, 1),
    ("running_state, full", training.running_state, 128, 1, 1),
    ("running_state, long", training.running_state, 4, 8, 1),
]
NF4_WORKLOADS = [
    ("layers, small", partial(sweeps.run, "layers"), 1, 1, 7),
    ("generation, small", reading.generation, 1, 1, 3),
    ("isolation, full", _isolation, 16, 1, 1),
    ("running_state, full", training.running_state, 64, 1, 1),
]
WORKLOADS = {"none": BFLOAT16_WORKLOADS, "nf4": NF4_WORKLOADS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="TEXT", help="run only the workloads whose names contain one")
    parser.add_argument("--quantization", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", help="a model with the tokenizer of SmolLM2, in place of the random one")
    options = parser.parse_args()
    configure_libraries()
    start = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with TemporaryDirectory() as directory:
        model_path = options.model or random_model("mistral7b", directory)
        for quantization in options.quantization:
            rig = Rig(model_path, "bfloat16", quantization)
            for name, run_workload, *arguments in WORKLOADS[quantization]:
                if not options.filters or any(text in name for text in options.filters):
                    gc.collect()
                    torch.cuda.empty_cache()
                    print(f"{name}: quantization {quantization}, at {time.perf_counter() - start:.0f} s", flush=True)
                    run_workload(rig, *arguments)
    print(f"Finished in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
