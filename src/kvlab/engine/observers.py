"""Record attention mass and residuals while tokens run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvlab.engine.conditions import Scope, look_up_tokens, resize_table
from kvlab.engine.transfer import indices_to_device, to_device
from kvlab.errors import KvlabError
from kvlab.prompts.tokens import Span, Tokens, select


def as_names(spans: str | Sequence[str]) -> tuple[str, ...]:
    return (spans,) if isinstance(spans, str) else tuple(spans)


def require_one_length(prompts: Sequence[Tokens], span: Span) -> int:
    lengths = {len(positions) for positions in select(prompts, span)}
    if len(lengths) > 1:
        raise KvlabError(
            f"The span {span!r} has from {min(lengths)} to {max(lengths)} tokens in these prompts, so it makes no "
            "single tensor. Name as many tokens in each, as in 'span[-1]', or take one prompt at a time."
        )
    return lengths.pop()


@dataclass(frozen=True, eq=False)
class Observations:
    """`residuals[span]` is [prompts, layers, tokens, hidden]: the stream entering each layer, after any edit."""

    residuals: dict[str, Tensor] = field(repr=False)
    _mass: dict[str, Tensor] = field(repr=False)  # [prompts, tokens run, layers, heads]
    _prompts: Sequence[Tokens] = field(repr=False)
    _starts: Sequence[int] = field(repr=False)

    @cached_property
    def attention(self) -> dict[str, Tensor]:
        """For each watched span, [prompts, layers, query heads]: its attention mass, averaged over the tokens run."""
        return self.mean_over(
            [range(start, len(prompt)) for prompt, start in zip(self._prompts, self._starts, strict=True)]
        )

    def attention_from(self, span: Span) -> dict[str, Tensor]:
        """As `attention`, averaged over one span's tokens alone. It is NaN for a prompt with none of them."""
        chosen = select(self._prompts, span)
        if any(min(positions, default=start) < start for positions, start in zip(chosen, self._starts, strict=True)):
            raise KvlabError(f"This call did not run {span!r}. Watch in the call that writes or reads it.")
        return self.mean_over(chosen)

    def mean_over(self, chosen: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        offsets = [[at - start for at in positions] for positions, start in zip(chosen, self._starts, strict=True)]
        return {
            name: torch.stack([prompt[tokens].mean(0) for prompt, tokens in zip(mass, offsets, strict=True)])
            for name, mass in self._mass.items()
        }


class Recorder:
    def __init__(self, scope: Scope, watch: str | Sequence[str], residuals: str | Sequence[str], more: int = 0) -> None:
        """`more` tokens may be generated after those of the scope."""
        prompts, shape = scope.prompts, scope.network.architecture
        self.watched = as_names(watch)
        self._scope, self._device = scope, scope.network.device
        self._members = [scope.members(name) for name in self.watched]
        if self.watched:
            longest = max(len(prompt) - start for prompt, start in zip(prompts, scope.starts, strict=True))
            self._mass = torch.zeros(
                len(prompts), longest + more, shape.num_layers, shape.num_heads, len(self.watched), device=self._device
            )
        self._residuals: dict[str, tuple[np.ndarray, Tensor]] = {}
        for name in as_names(residuals):
            members = scope.running_members(name, "to record its residual")
            length = require_one_length(prompts, name)
            states = torch.zeros(len(prompts), shape.num_layers, length, shape.hidden_size, device=self._device)
            self._residuals[name] = np.where(members, members.cumsum(1) - 1, -1), states

    def __bool__(self) -> bool:
        return bool(self.watched or self._residuals)

    def build_span_mask(self, rows: slice, position_count: int) -> Tensor | None:
        """Return fp32 [prompts, positions, watched spans], 1 inside a span, or None if nothing is watched."""
        if not self.watched:
            return None
        tables = [resize_table(table[rows], position_count) for table in self._members]
        return to_device(np.stack(tables, axis=-1, dtype=np.float32), self._device)

    def select_residual_tokens(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the indices of the tokens whose residuals are recorded."""
        is_recorded = np.zeros(len(rows), dtype=bool)
        for table, _ in self._residuals.values():
            is_recorded |= look_up_tokens(table, rows, positions) >= 0
        return np.flatnonzero(is_recorded)

    def record(self, rows: np.ndarray, positions: np.ndarray, mass: Tensor | None, residuals: Tensor | None) -> None:
        """Store the results of a pass over the tokens at `rows` and `positions`.

        Args:
            mass: [tokens, layers, heads, watched spans].
            residuals: [tokens of `select_residual_tokens`, first layers, hidden].
        """
        if mass is not None:
            offsets = positions - np.array(self._scope.starts)[rows]
            self._mass[*indices_to_device(rows, offsets, device=self._device)] = mass
        if residuals is None:
            return
        selected = self.select_residual_tokens(rows, positions)
        for table, states in self._residuals.values():
            ordinals = look_up_tokens(table, rows[selected], positions[selected])
            in_span = np.flatnonzero(ordinals >= 0)
            token_indices, span_rows, span_offsets = indices_to_device(
                in_span, rows[selected[in_span]], ordinals[in_span], device=self._device
            )
            states[span_rows, : residuals.shape[1], span_offsets] = residuals[token_indices].float()

    def observations(self, grown: Sequence[Tokens] = ()) -> Observations:
        residuals = {name: states for name, (_, states) in self._residuals.items()}
        mass = dict(zip(self.watched, self._mass.unbind(-1), strict=True)) if self.watched else {}
        return Observations(residuals, mass, grown or self._scope.prompts, self._scope.starts)
