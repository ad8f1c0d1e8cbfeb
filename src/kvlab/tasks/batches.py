"""Batches of training indices, in an order set by the seed and the epoch."""

from collections.abc import Iterator

from torch.utils.data import DistributedSampler


class Batches:
    """Every process gets whole batches. A checkpoint records how far the epoch had come."""

    def __init__(self, count: int, size: int, seed: int) -> None:
        self.count, self.size = count, size
        self.sampler: DistributedSampler = DistributedSampler(range(count), num_replicas=1, rank=0, seed=seed)  # type: ignore[arg-type]
        self._given = self._skipped = 0

    def __len__(self) -> int:
        return -(-self.count // self.size)

    def __iter__(self) -> Iterator[list[int]]:
        order, first, self._skipped = list(self.sampler), self._skipped, 0
        for number in range(first, len(self)):
            self._given = number + 1
            yield order[number * self.size : (number + 1) * self.size]

    def state_dict(self) -> dict[str, int]:
        return {"given": self._given % len(self)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._skipped = state["given"]
