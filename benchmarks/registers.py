"""Sweep a state edit over layers and ranks: kvlab against plain transformers with hooks."""

import argparse
from functools import partial

import plain
import torch
from timing import ours_on, race
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import kvlab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, RANKS = 16, (1, 2, 4, 8)
READ = 5  # the phase, the line end, the next step's number, its cell and the bar


def padded(rows, device):
    """Padded on the left, so that the phase is in one column."""
    ids, mask = (
        pad_sequence([make(row) for row in rows], batch_first=True, padding_side="left").to(device)
        for make in (torch.tensor, lambda row: torch.ones(len(row), dtype=torch.long))
    )
    return ids, mask, (mask.cumsum(1) - 1).clamp(min=0)


def differences(model, cases):
    """[layers, cases, hidden]: the donor's residual at the phase token less the recipient's."""
    ids, mask, positions = padded([each.ids[:-1] for case in cases for each in (case.donor, case.origin)], model.device)
    hidden = model.model(ids, mask, positions, use_cache=False, output_hidden_states=True).hidden_states
    states = torch.stack([layer[:, -1] for layer in hidden[:-1]])
    return states[:, 0::2] - states[:, 1::2]


@torch.inference_mode()
def plain_sweep(model, tokenizer, fit, test, preset, reuse):
    """The real edit and a random one at each layer and rank. Returns the real edit's effects."""
    _, singular, bases = torch.linalg.svd(differences(model, fit), full_matrices=False)
    bases, moved = bases * (singular > 1e-5 * singular[:, :1])[..., None], differences(model, test)
    rest = [[tokenizer(f"\n{case.step + 1} {state}").input_ids for state in case.candidates] for case in test]
    rows = [[*case.origin.ids[:-1], *own[0][:-1]] for case, own in zip(test, rest, strict=True)]
    ids, mask, positions = padded(rows, model.device)
    phases = torch.tensor([[each[-1] for each in own] for own in rest], device=model.device)
    start = ids.shape[1] - READ if reuse else 0
    if reuse:
        written = plain.write(
            model.model, ids[:, :start], attention_mask=mask[:, :start], position_ids=positions[:, :start]
        )

    def lead(layer, shift):
        def hook(module, arguments):
            arguments[0][:, -READ] += shift

        with model.model.layers[layer].register_forward_pre_hook(hook):
            cache = plain.past(model.model, written) if reuse else {"use_cache": False}
            hidden = model.model(ids[:, start:], mask, positions[:, start:], **cache).last_hidden_state
        logits = model.lm_head(hidden[:, -1]).gather(1, phases)
        return logits[:, 0] - logits[:, 1]

    unedited, effects = lead(0, 0), []
    for layer, rank in [(layer, RANK) for layer in range(len(bases))] + [(preset, rank) for rank in RANKS]:
        basis = bases[layer, :rank]
        shift, other = moved[layer] @ basis.T @ basis, torch.linalg.qr(torch.randn_like(basis).T).Q
        effects.append(lead(layer, shift) - unedited)
        lead(layer, normalize(moved[layer] @ other @ other.T) * shift.norm(dim=1, keepdim=True))
    return torch.stack(effects).cpu()


def kvlab_sweep(lm, task, edit, names):
    """The whole intervention, which also runs the other controls and both selectivity tests."""
    rows = edit.run(lm, task).examples.query("edit == 'subspace' and sweep.notna()")
    return torch.tensor(rows.pivot(index=["sweep", "layer", "rank"], columns="example", values="effect")[names].values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    settings = parser.parse_args()

    lm = kvlab.load(MODEL, dtype="float32")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(lm.device).eval()
    task = kvlab.Transitions("q8", val_size=RANK, test_size=settings.cases)
    edit = kvlab.StateEdit(rank=RANK, sweep_layers=True, sweep_ranks=RANKS)
    trial = edit.prepare(lm.blueprint, task, None)
    test = [case for case in trial.test if case.test == "same_move"]
    by_hand = partial(plain_sweep, model, lm.tokenizer, trial.fit, test, edit.own_layer(trial))
    ours = partial(kvlab_sweep, lm, task, edit, [case.example.name for case in test])

    print(f"State edit: {len(test)} cases, {lm.num_layers} layers and {len(RANKS)} ranks, fp32, {lm.device}")
    contenders = {
        "transformers, full passes with hooks": partial(by_hand, reuse=False),
        "transformers, hooks and a reused cache": partial(by_hand, reuse=True),
    } | ours_on(lm, ours)
    reference, *others = race(contenders, settings.rounds).values()
    gap = max(float((effects - reference).abs().max()) for effects in others)
    print(f"  largest difference in effects: {gap:.1e} nats")
    assert gap < 1e-2


if __name__ == "__main__":
    main()
