"""One process among those that share a job."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """The one that writes files and logs."""
        return self.index == 0

    def gather(self, own: Any) -> list[Any]:
        """What each process has, in their order. All must call it."""
        everyone = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def compute_sum(self, value: Tensor) -> Tensor:
        """Return the sum of `value` over all processes, without waiting for a GPU. All must call it."""
        total = value.detach().clone()
        if self.count > 1:
            distributed.all_reduce(total)
        return total


ALONE = Ranks()
