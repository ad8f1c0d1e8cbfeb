"""Replay a function as a CUDA graph. Launching a 7B model's kernels one by one takes longer than running them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kvlab.engine.hardware import free_memory

_MAX_GRAPHS = 24
# The largest relative error between a replay and an eager call. Backward kernels add in no fixed order.
_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], Any]
    is_verified: bool = False


class GraphCache:
    """The CUDA graphs of one model, by input shape. They share one memory pool.

    The first call with a shape runs eagerly and captures a graph. The second runs both ways on its own inputs, and
    compares the results. Only later calls return a replay's result. After any failure, every call runs eagerly.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.tolerance = _FP32_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE
        self.has_failed = False
        self._graphs: dict[Hashable, _Graph] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._pool: Any = None
        self._pool_bytes = 0

    @property
    def is_enabled(self) -> bool:
        return supports_graphs(self.device) and not self.has_failed

    def run[Inputs, Outputs](
        self, function: Callable[[Inputs], Outputs], inputs: Inputs, key: Hashable, uncaptured_calls: int = 0
    ) -> Outputs:
        """Return `function(inputs)`.

        Args:
            function: Must not synchronize, and must be safe to run twice on the same inputs.
            inputs: Nested tuples of tensors and hashable constants.
            key: Identifies `function`, including the address and shape of each tensor that it uses besides `inputs`.
            uncaptured_calls: The number of eager calls with a shape before the one that captures it.
        """
        if not self.is_enabled:
            return function(inputs)
        leaves, structure = tree_flatten(inputs)
        key = (key, structure, *[(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        graph = self._graphs.pop(key, None)
        if graph is None:
            outputs = function(inputs)  # also initializes libraries, which cannot happen during a capture
            if uncaptured_calls:
                self._call_counts[key] += 1
                if self._call_counts[key] <= uncaptured_calls:
                    return outputs
            static_leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._add_graph(key, function, tree_unflatten(static_leaves, structure))
            return outputs

        self._graphs[key] = graph
        for static_input, tensor in zip(graph.inputs, _select_tensors(leaves), strict=True):
            static_input.copy_(tensor)
        outputs = tree_map_only(Tensor, Tensor.clone, graph.replay())  # the next replay overwrites the pool
        if graph.is_verified:
            return outputs
        expected = function(inputs)  # runs last, to overwrite whatever a wrong graph stored
        graph.is_verified = self._are_close(outputs, expected)
        if not graph.is_verified:
            self._disable("a replay differed from the eager result")
        return expected

    def _add_graph(self, key: Hashable, function: Callable[[Any], Any], static_inputs: Any) -> None:
        try:
            replay, self._pool, added_bytes = capture_graph(lambda: function(static_inputs), self.device, self._pool)
        except RuntimeError as error:
            self._disable(f"capture failed: {str(error).splitlines()[0]}")
            return
        self._graphs[key] = _Graph(_select_tensors(tree_leaves(static_inputs)), replay)
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._pool_bytes += added_bytes
        if 2 * self._pool_bytes > free_memory(self.device):  # eager calls need the same memory again, outside the pool
            self._disable(f"they take {self._pool_bytes / 1e9:.1f} GB, which leaves too little GPU memory")

    def _are_close(self, outputs: Any, expected: Any) -> bool:
        for actual, reference in zip(
            *(_select_tensors(tree_leaves(tree)) for tree in (outputs, expected)), strict=True
        ):
            actual, reference = actual.float(), reference.float()
            is_finite = reference.isfinite()
            error = (actual - reference).where(is_finite, 0).norm()
            if not error <= self.tolerance * reference.where(is_finite, 0).norm():
                return False
        return True

    def _disable(self, reason: str) -> None:
        self.has_failed = True
        self._graphs.clear()
        warnings.warn(f"CUDA graphs are disabled ({reason}). Results are unaffected, but slower.", stacklevel=2)


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph[Outputs](
    function: Callable[[], Outputs], device: torch.device, pool: Any
) -> tuple[Callable[[], Outputs], Any, int]:
    """Capture `function` into the memory `pool`, or a new one. Return its replay, the pool and the added bytes."""
    graph = torch.cuda.CUDAGraph()
    capture = torch.cuda.graph(graph, pool, _get_capture_stream(device), capture_error_mode="thread_local")
    # The outer stream context restores the current stream even if ending the capture raises.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()), capture:
        reserved_bytes = torch.cuda.memory_reserved()
        outputs = function()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay, graph.pool(), torch.cuda.memory_reserved(device) - reserved_bytes


def compute_module_key(model: nn.Module) -> int | None:
    """Hash the modules of `model` and the addresses of their tensors, or return None if any module has a hook.

    A graph runs no Python, so it would skip a hook, and it would keep reading a tensor that has been replaced.
    """
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return None
    identities: list[int] = []
    pending: list[Any] = [model]
    while pending:  # several times as fast as `model.modules()`, which builds each module's name
        module = pending.pop()
        has_hook = (
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        )
        if has_hook or "forward" in vars(module):  # a device map replaces `forward`
            return None
        identities.append(id(module))
        for tensors in (module._parameters, module._buffers):
            if tensors:
                identities += [tensor.data_ptr() for tensor in tensors.values() if tensor is not None]
        pending += module._modules.values()
    return hash(tuple(identities))


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Use one stream, since each would get a cuBLAS workspace of its own."""
    return torch.cuda.Stream(device)


def _select_tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
