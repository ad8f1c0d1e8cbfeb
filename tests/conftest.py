import os
from functools import cache

import pytest
import tiny
from stock import Stock

import kvlab

os.environ["WANDB_MODE"] = "offline"


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    tokenizer = tiny.small_tokenizer()
    return cache(
        lambda family, **changes: tiny.save_model(tmp_path_factory.mktemp(family), family, tokenizer, **changes)
    )


@pytest.fixture(scope="session")
def pair_of(folder_of):
    return cache(
        lambda family: (kvlab.load(folder_of(family), dtype="float32", device="cpu"), Stock(folder_of(family)))
    )


@pytest.fixture(params=tiny.FAMILIES)
def pair(request, pair_of):
    """Each family, as kvlab loads it and as stock transformers does."""
    return pair_of(request.param)


@pytest.fixture
def lm(pair_of):
    return pair_of("llama")[0]


@pytest.fixture
def stock(pair_of):
    return pair_of("llama")[1]


@pytest.fixture
def answering(folder_of):
    """A pair whose head can name nothing but the objects of the boxes task."""
    lm, stock = kvlab.load(folder_of("llama"), dtype="float32", device="cpu"), Stock(folder_of("llama"))
    objects = [stock.ids(f" {word}")[0] for word in kvlab.Boxes.VOCABULARY]
    for model in (lm.model, stock.model):
        model.lm_head.weight[[token for token in range(len(stock.tokenizer)) if token not in objects]] = 0
    return lm, stock


@pytest.fixture(scope="session")
def mistral_folder(tmp_path_factory):
    tokenizer = tiny.mistral_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return tiny.save_model(tmp_path_factory.mktemp("mistral7b"), "mistral", tokenizer, sliding_window=None)


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if weights get loaded."""
    monkeypatch.setattr("kvlab.engine.model.load_weights", lambda _: pytest.fail("The weights were loaded."))


@pytest.fixture(scope="session")
def model(folder_of):
    """The override that chooses a tiny model."""
    return f"model.name_or_path={folder_of('llama')}"
