"""Training for a fixed number of steps, writing included, and how much of the matmul rate it reaches."""

import time
from functools import partial

import lightning
import plain
import torch
from peft import LoraConfig, get_peft_model
from rig import Shelves
from timing import KVLAB, ours_on, race
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

import kvlab
from kvlab.engine.adapter import ATTENTION_TARGETS
from kvlab.engine.store import Store
from kvlab.engine.training_step import TrainingStep
from kvlab.regimes.reader import Isolation
from kvlab.regimes.scratchpad import RunningState

RATE, WARMUP, DECAY_SHARE = 2e-4, 10, 1 / 3
EPOCHS = 5  # as in the default run


def adapted(lm):
    """As in kvlab's defaults: the upper layers on a CPU, and all on a card."""
    return list(range(lm.num_layers // 2 + 1 if lm.device.type == "cpu" else 0, lm.num_layers))


def attached(lm, regime, task):
    regime.prepare(lm.blueprint, task)
    torch.manual_seed(0)
    regime.attach(lm, Store("auto"))
    return regime


def kvlab_training(lm, make_regime, make_task, epochs):
    regime = attached(
        lm, make_regime(learning_rate=RATE, warmup_steps=WARMUP, decay_share=DECAY_SHARE), task := make_task()
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=epochs, gradient_clip_val=1, devices=1, **quiet).fit(regime, datamodule=task)
    return torch.tensor(regime.losses)


def plain_training(model, layers, task, epochs, loss_of):
    torch.manual_seed(0)
    peft = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=32, target_modules=list(ATTENTION_TARGETS), layers_to_transform=layers)
    )
    weights, loader, losses = (
        [weight for weight in peft.parameters() if weight.requires_grad],
        task.train_dataloader(),
        [],
    )
    steps = epochs * len(loader)
    optimizer = torch.optim.AdamW(weights, RATE, betas=Isolation.BETAS, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARMUP, (steps - step) / (steps * DECAY_SHARE))
    )
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            loss = loss_of(peft, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
    peft.unload()
    return torch.tensor(losses)


def assert_like_losses(outputs):
    """Rounding in bf16 makes runs drift apart over the steps; the tests compare gradients in fp32."""
    for name, losses in outputs.items():
        assert (
            abs(losses[0] / outputs[KVLAB][0] - 1) < 0.03 and abs(losses.mean() / outputs[KVLAB].mean() - 1) < 0.03
        ), name


def isolation(rig, count, length, rounds, with_paper_recipe=True):
    make_task = partial(Shelves, 32 * count, 3 * length + length // 2 * 5)
    task, model, layers = make_task(), rig.model, adapted(rig.lm)
    prompts, spans = rig.ids(task, [each.spans for each in task.lessons()])
    questions = rig.tokens(q.text + q.answer for each in task.lessons() for q in each.questions).unflatten(0, (-1, 2))
    visible = [position for position in range(prompts.shape[1]) if position not in spans["state"]]
    positions = torch.arange(questions.shape[2] - 1, device=model.device)[None] + prompts.shape[1]
    print(f"  {EPOCHS} epochs on {len(prompts)} prompts of {prompts.shape[1]} tokens, 16 a step")

    def loss_of(writes, kept, peft, batch):
        """The cache holds the visible entries alone, and only the answer's row reaches the head."""
        if new := [index for index in batch if writes != "once" or index not in kept]:
            with torch.no_grad(), peft.disable_adapter():
                written = plain.write(model.model, prompts[new].repeat_interleave(1 + (writes == "question"), 0))
            stacked = torch.stack(
                [part[:: 1 + (writes == "question"), :, visible] for layer in written for part in layer], dim=1
            )
            kept |= dict(zip(new, stacked, strict=True))
        entries = torch.stack(
            [(kept.get if writes == "once" else kept.pop)(index) for index in batch]
        ).repeat_interleave(2, 0)
        cache, ids = (
            plain.past(model.model, entries.transpose(0, 1).unflatten(0, (-1, 2))),
            questions[batch].flatten(0, 1),
        )
        hidden = model.model(ids[:, :-1], position_ids=positions, **cache).last_hidden_state
        return cross_entropy(model.lm_head(hidden[:, -1]).float(), ids[:, -1])

    recipes = {"the paper's: a write for each question": "question"} if with_paper_recipe else {}
    recipes["peft, caches kept"] = "once"
    contenders = {
        name: lambda writes=writes: plain_training(model, layers, task, EPOCHS, partial(loss_of, writes, {}))
        for name, writes in recipes.items()
    }
    ours = partial(kvlab_training, rig.lm, partial(Isolation, layers=layers), make_task, EPOCHS)
    assert_like_losses(race(contenders | ours_on(rig.lm, ours), rounds))


def running_state(rig, count, length, rounds):
    make_task = partial(
        kvlab.Transitions, "q8", num_moves=8 * length, train_size=8 * count, val_size=1, test_size=1, batch_size=8
    )
    model, regime = rig.model, RunningState()
    regime.prepare(rig.lm.blueprint, task := make_task())
    trees = [example.tree for example in regime.examples]
    assert all(tree.positions == list(range(len(tree.ids))) for tree in trees)
    ids = [torch.tensor(tree.ids, device=model.device) for tree in trees]
    print(f"  {count} steps on 8 sequences of {len(ids[0])} tokens")

    def loss_of(peft, batch):
        scored = [(row, node, token) for row, index in enumerate(batch) for *_, node, token in trees[index].targets]
        rows, nodes, tokens = torch.tensor(scored, device=model.device).unbind(1)
        hidden = model.model(
            pad_sequence([ids[index] for index in batch], batch_first=True), use_cache=False
        ).last_hidden_state
        return cross_entropy(model.lm_head(hidden[rows, nodes]).float(), tokens)

    theirs = partial(plain_training, model, None, task, 1, loss_of)
    assert_like_losses(
        race(
            {"transformers + peft": theirs}
            | ours_on(rig.lm, partial(kvlab_training, rig.lm, RunningState, make_task, 1)),
            rounds,
        )
    )


def matmul_share(rig, count, length, rounds):
    """The linear layers' FLOP/s over that of the model's widest matmul alone, measured in turns."""
    lm, task = rig.lm, Shelves(32 * count, 6 * length + length // 2)
    regime = attached(lm, Isolation(layers=adapted(lm)), task)
    step = TrainingStep(regime.build_features())
    like = {"dtype": lm.dtype, "device": lm.device}
    states, weight = (
        torch.randn(1536, lm.hidden_size, **like),
        torch.randn(lm.model.config.intermediate_size, lm.hidden_size, **like),
    )
    jobs = {
        "matmul": lambda: [linear(states, weight).shape for _ in range(100)],
        "write": lambda: lm.write([example.prompt for example in regime.examples]),
        "training step": lambda: step.compute_loss(range(16)).backward(),
    }
    flops, seconds = {}, {name: [] for name in jobs}
    for name, job in jobs.items():
        with FlopCounterMode(display=False) as counter:
            job()
        flops[name] = sum(
            number for op, number in counter.get_flop_counts()["Global"].items() if str(op).endswith("mm")
        )
    for name in list(jobs) * max(3, rounds):
        start = time.perf_counter()
        jobs[name]()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds[name].append(time.perf_counter() - start)
    rates = {name: flops[name] / min(times) / 1e9 for name, times in seconds.items()}
    print(*(f"  {name:<16}{rate:8.0f} GFLOP/s {rate / rates['matmul']:5.0%}" for name, rate in rates.items()), sep="\n")
