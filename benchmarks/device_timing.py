"""Timing on a GPU: device events around calls that rotate through more data than the L2 cache holds."""

import functools
import math
import statistics

import pytest
import torch

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def rotation(make):
    """Results of make(), which are tensors or tuples of them: enough to fill L2 four times over."""
    first = make()
    size = sum(tensor.nbytes for tensor in (first if isinstance(first, tuple) else [first]))
    count = math.ceil(4 * torch.cuda.get_device_properties().L2_cache_size / size)
    return [first, *(make() for _ in range(min(max(count, 4), 64) - 1))]


class Eager:
    """Calls `function` on each input. Python's time counts wherever the device has to wait for it."""

    def __init__(self, function, inputs):
        self.function, self.inputs = function, inputs

    def __call__(self):
        for each in self.inputs:
            self.function(each)


class Graphed(Eager):
    """The same calls replayed from a CUDA graph, which leaves only the device's time."""

    def __init__(self, function, inputs):
        super().__init__(function, inputs)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                function(inputs[0])
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            super().__call__()

    def __call__(self):
        self.graph.replay()


def passes(model, dtype):
    """A function that runs the forward and backward passes on a batch."""

    def run(x):
        model.zero_grad()
        with torch.autocast("cuda", dtype, cache_enabled=False):
            model(x).float().square().mean().backward()

    return run


def device_clock(calls):
    """Seconds per input. An untimed round goes first, so that the card is not idle at the start."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    calls()
    start.record()
    calls()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / len(calls.inputs)


def _median_seconds(function, inputs):
    calls = Eager(function, inputs)
    return statistics.median(device_clock(calls) for _ in range(9))


@functools.cache
def copy_bandwidth():
    """Bytes read plus written per second, in a 1 GiB copy."""
    source = torch.randn(2**28, device="cuda")
    return 2 * source.nbytes / _median_seconds(torch.empty_like(source).copy_, [source] * 2)


@functools.cache
def matrix_rate():
    """Operations per second in a bf16 product of random 8192 x 8192 matrices."""
    a, b = torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    return 2 * 8192**3 / _median_seconds(a.matmul, [b] * 2)


def note_memory_share(comparison, moved_bytes):
    share = moved_bytes / comparison.seconds["dcasefast"] / copy_bandwidth()
    comparison.columns.update(share_of_copy=share, copy_tb_per_s=copy_bandwidth() / 1e12)


def note_matrix_share(comparison, operations):
    share = operations / comparison.seconds["dcasefast"] / matrix_rate()
    comparison.columns.update(share_of_matmul=share, matmul_tflops=matrix_rate() / 1e12)
