"""Order examples and divide them by their content alone, never by their row order or their file's name."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from kvlab.tasks.examples import Example, fingerprint


def shuffle_by_content(examples: Sequence[Example], seed: int = 0) -> list[Example]:
    return sorted(examples, key=lambda example: fingerprint([seed, example.content_hash]))


def split_in_halves(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Return a fit half and a test half. Each unit stays whole.

    Units that share a context, as recipient or donor, stay together unless they make up more than half of all.
    Then they are cut where few links cross, and `exclude_shared_contexts` must drop those.
    """
    if not examples:
        return [], []
    units = sorted({example.unit for example in examples})
    unit_indices = {unit: index for index, unit in enumerate(units)}
    links = sorted(
        {(unit_indices[example.unit], context) for example in examples for context in example.context_hashes}
    )
    context_indices = len(units) + np.unique([context for _, context in links], return_inverse=True)[1]
    node_count = int(context_indices.max()) + 1
    edges = np.ones(len(links)), ([index for index, _ in links], context_indices)
    graph = coo_array(edges, shape=(node_count, node_count)).tocsr()
    labels = connected_components(graph, directed=False)[1]
    components: dict[int, list[str]] = {}
    for node in reverse_cuthill_mckee(graph):  # linked nodes are close in this order
        if node < len(units):
            components.setdefault(labels[node], []).append(units[node])

    fit_units: list[str] = []
    test_units: list[str] = []
    for component in sorted(components.values(), key=lambda component: (-len(component), min(component))):
        test_count = -(-len(units) // 2)
        if len(component) > test_count:
            test_units, fit_units = component[:test_count], component[test_count:]
        else:
            min(test_units, fit_units, key=len).extend(component)
    is_fit = dict.fromkeys(test_units, False) | dict.fromkeys(fit_units, True)
    fit = [example for example in examples if is_fit[example.unit]]
    return fit, [example for example in examples if not is_fit[example.unit]]


def exclude_shared_contexts(fit: Sequence[Example], test: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Drop examples until no context is on both sides, in any role. Those that borrow a donor across go first."""
    fit_recipients, test_recipients = ({example.context_hashes[0] for example in side} for side in (fit, test))
    test = [example for example in test if fit_recipients.isdisjoint(example.context_hashes[1:])]
    test_contexts = test_recipients.union(*(example.context_hashes for example in test))
    return [example for example in fit if test_contexts.isdisjoint(example.context_hashes)], test
