from random import Random

import kvlab

CITIES = (" Paris", " Rome", " Oslo", " Lima", " Cairo", " Delhi")


class Visits(kvlab.Task):
    def __init__(self, size: int, **settings):
        super().__init__(**settings)
        self.size = size

    def make_examples(self, split):
        first = {"train": 0, "val": 1, "test": 2}[split] * self.size  # so no two splits share a guest
        return [self.example(guest) for guest in range(first, first + self.size)]

    def example(self, guest):
        city = Random(f"{self.seed} {guest}").choice(CITIES)
        spans = {"state": f"Guest {guest} lives in{city}.\n", "op": f"Guest {guest} goes home.\n"}
        return kvlab.Example(f"guest {guest}", spans, (kvlab.Question("The guest is now in", city, "all", CITIES),))
