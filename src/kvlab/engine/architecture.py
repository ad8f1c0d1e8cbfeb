"""Which models kvlab can run, and the checking of layer and head selections against one."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from kvlab.errors import KvlabError

# In these, a token reaches another through attention alone, and the model is a plain stack of its layers.
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "olmo3")

# None is all. A string is an inclusive range such as "20-23", for the command line.
type Indices = int | str | Iterable[int] | None


@dataclass(frozen=True)
class Architecture:
    family: str
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    hidden_size: int
    vocab_size: int

    @classmethod
    def of(cls, config: Any) -> Self:
        if config.model_type not in FAMILIES:
            name = (config.architectures or [config.model_type])[0]
            raise KvlabError(
                f"The architecture {name} ({config.model_type}) is not supported: kvlab can't show that its masks "
                f"and edits hold there. Use a model of one of these families: {', '.join(FAMILIES)}."
            )
        if "longrope" in str(config.rope_parameters):
            raise KvlabError("LongRoPE is not supported: its keys change with the prompt's length. Use another model.")
        heads = config.num_attention_heads
        return cls(
            config.model_type,
            config.num_hidden_layers,
            heads,
            config.num_key_value_heads or heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
            config.hidden_size,
            config.vocab_size,
        )

    @property
    def has_experts(self) -> bool:
        return self.family in ("mixtral", "qwen3_moe")

    def layers(self, chosen: Indices = None) -> tuple[int, ...]:
        return _resolve("layer", chosen, self.num_layers)

    def heads(self, chosen: Indices = None) -> tuple[int, ...]:
        return _resolve("head", chosen, self.num_heads)

    def kv_heads(self, chosen: Indices = None) -> tuple[int, ...]:
        return _resolve("KV head", chosen, self.num_kv_heads)

    def heads_reading(self, kv_heads: Indices) -> tuple[int, ...]:
        """The query heads that share the given KV heads."""
        group = self.num_heads // self.num_kv_heads
        return tuple(kv_head * group + member for kv_head in self.kv_heads(kv_heads) for member in range(group))


def _resolve(kind: str, chosen: Any, count: int) -> tuple[int, ...]:
    if chosen is None:
        return tuple(range(count))
    if isinstance(chosen, str) and (bounds := re.fullmatch(r"(\d+)-(\d+)", chosen)):
        chosen = range(int(bounds[1]), int(bounds[2]) + 1)
    if isinstance(chosen, range):
        chosen = chosen[: count + 1]  # a longer one holds an index that is out of range by then
    chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    if isinstance(chosen, list | tuple) and any(isinstance(index, bool) for index in chosen):
        if len(chosen) != count:
            raise KvlabError(f"A mask over {kind}s needs {count} items, not {len(chosen)}.")
        chosen = [index for index, wanted in enumerate(chosen) if wanted]
    try:
        indices = sorted({operator.index(index) for index in (chosen if isinstance(chosen, Iterable) else [chosen])})
    except TypeError:
        raise KvlabError(f"Give {kind}s as a number, a list of numbers or a range like 2-5, not {chosen!r}.") from None
    if not indices:
        raise KvlabError(f"The selection holds no {kind}. Choose from 0 to {count - 1}, or leave it out for all.")
    for index in indices:
        if not 0 <= index < count:
            raise KvlabError(f"The {kind} {index} is out of range: this model has {kind}s 0 to {count - 1}.")
    return tuple(indices)
