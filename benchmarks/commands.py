"""Each workload as a typed command, start-up, controls and report included."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
SIZES = {"small": (1, 1), "many": (10, 1), "long": (1, 10)}
BARE = "import transformers; transformers.AutoModelForCausalLM.from_pretrained('HuggingFaceTB/SmolLM2-135M-Instruct')"


def commands(count, length, chats):
    boxes = f"--config-dir {Path(__file__).parent} task=shelves task.lines={6 * length + length // 2} task.count="
    few, trained = f"{boxes}{4 * count}", "with_base=false trainer.max_epochs="
    moves = f"task=q8 task.num_moves={8 * length} task.train_size={8 * count} task.val_size=1 task.test_size=1"
    return {
        "isolation": f"train {boxes}{8 * count} {trained}2",
        "running_state": f"train regime=running_state {moves} {trained}1 "
        "interventions.state_probe=null interventions.state_edit=null",
        "views": f"evaluate {boxes}{8 * count}",
        "locate": f"intervene intervention=locate {few}",
        "steering": f"intervene intervention=steer {few}",
        "knockout": f"intervene intervention=knockout intervention.sweep=layers {few}",
        "gar": f"intervene intervention=gar task=file task.path={chats}",
        "conversation": f"intervene intervention=closure task=retention task.test_size={2 * count} task.reply_tokens=8 "
        f"task.turns={4 * length} task.ask_every={2 * length} intervention.window={96 * length} "
        "intervention.closures=[none,window_sink,goal]",
    }


def timed(label, *words):
    start = time.perf_counter()
    job = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0, words
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"  {label:<36}{time.perf_counter() - start:7.1f} s {peak / 1e9:6.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    timed("a script that only loads the model", "-c", BARE)
    timed("train.py --help", ROOT / "train.py", "--help")
    record = json.loads((ROOT / "examples/chats.jsonl").read_text().splitlines()[0])["messages"]
    for size in options.sizes:
        with TemporaryDirectory() as folder:
            count, length = SIZES[size]
            chats = Path(folder) / "chats.jsonl"
            lines = [
                [{"role": "system", "content": f"You are guide {index}."}, *record[1:] * length]
                for index in range(4 * count)
            ]
            chats.write_text("\n".join(json.dumps({"messages": each}) for each in lines))
            for name, line in commands(count, length, chats).items():
                script, *words = line.split()
                options_first = sorted(words, key=lambda word: "=" in word)
                if name in options.workloads or not options.workloads:
                    timed(
                        f"{name}, {size}",
                        ROOT / f"{script}.py",
                        *options_first,
                        "model=smollm2_135m",
                        f"hydra.run.dir={folder}/{name}",
                    )


if __name__ == "__main__":
    main()
