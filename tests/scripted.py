"""A real model whose weights make it give one fixed reply, and the directory of the sample input files."""

from itertools import pairwise
from pathlib import Path

import torch

import kvlab

INPUTS = Path(__file__).parent / "inputs"


def load_scripted_model(directory, token_ids):
    """Return a bigram model in which each of `token_ids` predicts the next one, and any other token the end of text."""
    lm = kvlab.load(directory, dtype="float32", device="cpu")
    embedding, head = lm.model.model.embed_tokens.weight, lm.model.lm_head.weight
    for layer in lm.model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    lm.model.model.norm.weight.fill_(1)
    embedding.zero_()[:, 0] = 1
    head.zero_()[lm.tokenizer.eos_token_id, 0] = 1
    for dimension, (token, next_token) in enumerate(pairwise(token_ids), 1):
        if embedding[token, 0]:
            embedding[token] = torch.eye(lm.hidden_size)[dimension]
            head[next_token, dimension] = 1
    return lm
