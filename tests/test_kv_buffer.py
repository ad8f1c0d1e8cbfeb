"""Conversations grow one buffer in place, and every version of it keeps its entries."""

from random import Random

import pytest
import torch
from stock import close

import kvlab
from kvlab.engine.entries import allocate
from kvlab.engine.kv_buffer import KVBuffer, KVBufferVersion


@pytest.mark.parametrize("seed", range(8))
def test_versions_equal_private_copies_under_random_writes_reads_and_deletions(seed, lm):
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    buffer = KVBuffer(lm.writer, 2, 0, allocate(lm.writer, 2, 0))
    empty = torch.zeros(lm.num_layers, 2, lm.num_kv_heads, 0, lm.head_dim)
    live = [(KVBufferVersion(buffer, [0, 0]), [empty, empty])]  # with a copy of each row
    for _ in range(60):
        version, rows = random.choice(live)
        starts = [max(0, row.shape[3] - random.choice([0, 0, 1, 9])) for row in rows]
        tails = [torch.randn(*empty.shape[:3], random.randint(1, 20), lm.head_dim, generator=generator) for _ in rows]
        rows = [torch.cat([row[..., :start, :], tail], 3) for row, start, tail in zip(rows, starts, tails, strict=True)]
        buffer = version.open_for_writing(starts, max(row.shape[3] for row in rows))
        for index, (start, tail) in enumerate(zip(starts, tails, strict=True)):
            for layer, (keys, values) in zip(buffer.layers, tail, strict=True):
                columns = slice(start, start + keys.shape[1])
                layer.keys[index, :, columns], layer.values[index, :, columns] = keys, values
        live.append((KVBufferVersion(buffer, [row.shape[3] for row in rows]), rows))
        while len(live) > random.randint(1, 6):
            live.pop(random.randrange(len(live)))
        # Views of several versions are in use at once, as a donor's and a recipient's are.
        views = [(list(version), rows) for version, rows in random.sample(live, random.randint(0, len(live)))]
        for layers, rows in views:
            stored = torch.stack([torch.stack([layer.keys, layer.values]) for layer in layers])
            for index, row in enumerate(rows):
                assert torch.equal(stored[:, :, index, :, : row.shape[3]], row)


def test_conversation_holds_one_buffer_and_its_branches_stay_intact(lm, stock, monkeypatch):
    buffer_count, initialize = [], KVBuffer.__init__
    monkeypatch.setattr(KVBuffer, "__init__", lambda *args: buffer_count.append(1) or initialize(*args))
    conversation = kvlab.Conversation.start(lm, ["Box A contains the key. " * 40, "Box B."])
    for _ in range(12):
        conversation = conversation.reply("Swap Box A and Box B.", max_new_tokens=6, temperature=1.0)
        lm.read(conversation.history, "Box A")
        assert (
            sum(layer.nbytes for layer in conversation.history.entries.buffer.layers)
            <= 1.3 * conversation.history.nbytes
        )
    assert len(buffer_count) == 1

    first, second = (conversation.reply(text, max_new_tokens=6) for text in ("Box A?", "What now?"))
    branches = [first, second, first.reply("And?"), second.reply("So?"), conversation]
    for cache in (branch.cache for branch in branches):
        for ids, logits in zip(cache.input_ids, lm.read(cache).logits, strict=True):
            close(logits, stock.plain(ids)[-1], 1e-3)


def test_branch_that_overflows_does_not_affect_later_branches(lm):
    conversation = kvlab.Conversation.start(lm, ["Box A contains the key.", "Box B."])
    expected = conversation.reply("Box A?", max_new_tokens=4).replies
    overflow = kvlab.add_residual(None, torch.full((lm.hidden_size,), 3e38), layers=[0, 1])
    with pytest.raises(kvlab.KvlabError, match="NaN"):
        conversation.reply("Swap Box A and Box B.", max_new_tokens=9, edits=[overflow])
    assert conversation.reply("Box A?", max_new_tokens=4).replies == expected
