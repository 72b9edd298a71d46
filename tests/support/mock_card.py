"""A stand-in for cuda:0, so that the Python which only a GPU reaches can run without one.

Its tensors are in host memory, with a mark on their storage, and its kernels are the CUDA source built for
the host. It keeps CUDA's rules about where tensors are, what waits for the device and what a graph replays.
"""

import contextlib
import functools
import threading
import types

import torch
import torch._dynamo  # it lists torch's functions on import, and must find the real ones
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dcasefast import _native

CARD, HOST, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_generator = torch.Generator()


class _Thread(threading.local):
    graph = None  # the one being captured
    waits_are_errors = False

    def __init__(self):
        self.downloads = []


_thread = _Thread()


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def _put(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


def on_card(tensor):
    return type(tensor) in (Tensor, torch.nn.Parameter) and _place(tensor) == "card"


def _synchronize(*_):
    if _thread.graph:
        raise RuntimeError("mock card: waiting for the device is not allowed while a graph is captured")
    with _disable_current_modes(), torch.inference_mode():
        while _thread.downloads:
            Tensor.copy_(*_thread.downloads.pop())


def _wait(cause):
    if _thread.waits_are_errors or _thread.graph:
        raise RuntimeError(f"mock card: {cause} waits for the device")
    _synchronize()


def _transfer(target, source, non_blocking):
    """Checks a copy between the host and the card. A download arrives only when the host next waits."""
    on_host = source if on_card(target) else target
    if not non_blocking or (_thread.graph and _place(on_host) != "pinned"):
        _wait("a copy between the host and the card")
    elif on_host is target and target.is_floating_point():
        _thread.downloads.append((target, target.clone()))
        target.fill_(torch.nan)


def _check_places(op, args, kwargs):
    tensors = _tensors((args, kwargs))
    if op.overloadpacket in _INDEXING:
        indices = _tensors(args[1])
        if any(index.dtype == torch.bool for index in indices) and on_card(args[0]):
            _wait("indexing with a mask")
        if on_card(args[0]) and not all(map(on_card, indices)):
            _wait("indexing with a host tensor")
            tensors = [each for each in tensors if not any(each is index for index in indices)]
    elif _WAITING_TAGS & set(op.tags) and "output_size" not in kwargs:
        _wait(op)
    written = args[:1] if op._schema.is_mutable else ()
    if any(each.dim() and not on_card(each) for each in tensors) or not all(map(on_card, _tensors(written))):
        raise RuntimeError(f"mock card: {op} got tensors on both the host and the card")


def _draw(op, *args, **kwargs):
    """Runs a random operator with the card's generator in place of the host's."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        torch.rand(1)  # one seed gives a card other numbers than it gives the host
        return op(*args, **kwargs)
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


class _Rules(TorchDispatchMode):
    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op.namespace == "dcasefast":
            with _rules():
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        from_card = any(map(on_card, _tensors((args, kwargs))))
        # C++ believes that every tensor is on the host, so only `_to` can ask for a download.
        to_card = from_card or kwargs.get("device", HOST) in (CARD, torch.device("cuda"))
        pins = kwargs.pop("pin_memory", False)
        if not to_card:
            return _put(op(*args, **kwargs), "pinned") if pins else op(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = HOST
        is_copy = op is aten.copy_.default
        if from_card and not is_copy:
            _check_places(op, args, kwargs)
        run = functools.partial(_draw, op) if torch.Tag.nondeterministic_seeded in op.tags else op
        if _thread.graph and not op.is_view and torch.Tag.inplace_view not in op.tags:
            out = _thread.graph.record(run, args, kwargs)
        else:
            out = run(*args, **kwargs)
        if is_copy:
            if on_card(args[0]) != on_card(args[1]):
                _transfer(*args[:2], non_blocking=any(args[2:]))
            return out
        for each in _tensors(out):
            _put(each, "card")
        if op is aten._to_copy.default and not from_card:
            _transfer(out, args[0], kwargs.get("non_blocking"))
        return out


@contextlib.contextmanager
def _rules():
    """Not `with _Rules()`: our operators would take that for tracing, and leave their eager path."""
    torch._C._push_on_torch_dispatch_stack(_Rules())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Graph:
    """Capture changes no tensor. A replay repeats the device's work on the same memory, and no Python."""

    def __init__(self):
        self._work, self._before = [], {}

    def record(self, run, args, kwargs):
        def alias(tensor):
            return tensor.detach() if on_card(tensor) or tensor.dim() else tensor.clone()

        args_now, kwargs_now = tree_map_only(Tensor, alias, (args, kwargs))
        for storage in (each.untyped_storage() for each in _tensors((args, kwargs)) if on_card(each)):
            if storage not in self._before:
                self._before[storage] = storage.clone()
        out = run(*args, **kwargs)
        self._work.append((run, args_now, kwargs_now, [each.detach() for each in _tensors(out)]))
        return out

    @contextlib.contextmanager
    def capture(self, *_, **__):
        _synchronize()
        _thread.graph, random_state = self, _generator.get_state()
        try:
            yield
        finally:
            _thread.graph = None
            _generator.set_state(random_state)
            with _disable_current_modes():
                while self._before:
                    torch.UntypedStorage.copy_(*self._before.popitem())

    def replay(self):
        with _disable_current_modes(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for run, args, kwargs, outputs in self._work:
                for target, found in zip(outputs, _tensors(run(*args, **kwargs)), strict=True):
                    if target.data_ptr() != found.data_ptr():
                        target.copy_(found)


class _Kernels:
    """The CUDA module: it refuses host memory, and a graph records its launches."""

    def __init__(self, host_cuda):
        self._host_cuda = host_cuda

    def __getattr__(self, name):
        function = getattr(self._host_cuda, name)

        def launch(*args, **kwargs):
            if not all(map(on_card, _tensors((args, kwargs)))):
                raise RuntimeError(f"mock card: the kernel {name} got a host tensor")
            if _thread.graph and args and isinstance(args[0], tuple):
                graph, _thread.graph = _thread.graph, None
                try:
                    with _disable_current_modes():
                        return graph.record(run, args, kwargs)
                finally:
                    _thread.graph = graph
            return run(*args, **kwargs)

        def run(*args, **kwargs):
            with _rules():
                return function(*args, **kwargs)

        return launch


class _Event:
    """The card's clock counts cycles of 1 ns: those slept, and one for each event."""

    cycles = 0

    def __init__(self, **_):
        pass

    @classmethod
    def sleep(cls, cycles):
        cls.cycles += cycles

    def record(self, _stream=None):
        self.sleep(1)
        self._at = self.cycles

    def elapsed_time(self, end):
        return (end._at - self._at) / 1e6

    synchronize = _synchronize


class _Stream:
    def __init__(self, _device=None):
        pass

    def wait_stream(self, _other):
        pass

    def record_event(self, event=None):
        event = event or _Event()
        event.record()
        return event

    synchronize = _synchronize


class _Download(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, non_blocking):
        with _disable_current_modes():
            copy = tensor.clone()
            _transfer(_put(copy, "pinned" if non_blocking else "host"), tensor, non_blocking)
        return copy

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(CARD), None


def _to(tensor, *args, copy=False, **kwargs):
    args = [each for arg in args for each in ((arg.device, arg.dtype) if isinstance(arg, Tensor) else [arg])]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    moves = device is not None and device.type != tensor.device.type
    if moves and device.type == "cpu":
        tensor = _Download.apply(tensor, non_blocking)
    target = CARD if moves and device.type == "cuda" else torch._C.TensorBase.device.__get__(tensor)
    layout = layout or torch.preserve_format
    return torch._C.TensorBase.to(tensor, target, dtype, non_blocking, copy, memory_format=layout)


def _numpy(tensor, *, force=False):
    if on_card(tensor) and not force:
        raise TypeError("mock card: can't convert cuda:0 device type tensor to numpy")
    return torch._C.TensorBase.numpy(tensor.cpu() if on_card(tensor) else tensor, force=force)


def _pin_memory(tensor):
    if on_card(tensor):
        raise RuntimeError("mock card: only host tensors can be pinned")
    return _put(tensor.clone(), "pinned")


@torch.no_grad()
def _flatten_parameters(layer):
    """As for cuDNN, a recurrent layer's weights on the card are views of one buffer."""
    weights = list(layer.parameters())
    if all(map(on_card, weights)):
        buffer = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(part.view_as(weight))


def _with_cuda_as_cpu(function):
    return lambda *args: function(*("cpu" if arg == "cuda" else arg for arg in args))


def install():
    """For the rest of the process."""
    base, real_load, run_thread = torch._C.TensorBase, _native.load, threading.Thread._bootstrap_inner
    group, new_group = torch._C._group_tensors_by_device_and_dtype, torch.distributed.new_group
    kernels = _Kernels(real_load("cuda_host"))

    def thread_with_rules(thread):
        with _rules():
            run_thread(thread)

    def nothing(*_, **__):
        return contextlib.nullcontext()

    replacements = {
        Tensor: {
            "device": property(lambda self: CARD if on_card(self) else base.device.__get__(self)),
            "is_cuda": property(on_card),
            "is_cpu": property(lambda self: self.device == HOST),
            "to": _to,
            "cpu": lambda self: self.to(HOST),
            "cuda": lambda self, *_, **options: self.to(CARD, **options),
            "numpy": _numpy,
            "tolist": lambda self: base.tolist(self.cpu() if on_card(self) else self),
            "pin_memory": _pin_memory,
            "is_pinned": lambda self: _place(self) == "pinned",
            "record_stream": nothing,
        },
        torch: {
            name: _with_cuda_as_cpu(getattr(torch, name))
            for name in (
                "is_autocast_enabled",
                "set_autocast_enabled",
                "get_autocast_dtype",
                "set_autocast_dtype",
            )
        },
        torch._C: {
            "_cuda_getCurrentRawStream": lambda _: 0,
            "_group_tensors_by_device_and_dtype": lambda *args: {
                (lists[0][0][0].device, dtype): lists for (_, dtype), lists in group(*args).items()
            },
        },
        torch.cuda: {
            **dict.fromkeys(["_lazy_init", "device", "stream", "set_device", "empty_cache"], nothing),
            "is_available": lambda: True,
            "is_bf16_supported": lambda *_, **__: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_name": lambda *_: "mock card",
            "get_device_capability": lambda *_: (9, 0),
            "get_device_properties": lambda *_: types.SimpleNamespace(uuid="mock card"),
            "mem_get_info": lambda *_: (2**32, 2**32),
            "default_generators": (_generator,),
            "manual_seed_all": _generator.manual_seed,
            "synchronize": _synchronize,
            "set_sync_debug_mode": lambda mode: setattr(_thread, "waits_are_errors", mode == "error"),
            "Event": _Event,
            "_sleep": _Event.sleep,
            "Stream": _Stream,
            "current_stream": _Stream,
            "CUDAGraph": _Graph,
            "graph": _Graph.capture,
            "graph_pool_handle": nothing,
            "is_current_stream_capturing": lambda: _thread.graph is not None,
        },
        torch.accelerator: {"current_accelerator": lambda *_, **__: None},
        torch.nn.RNNBase: {"flatten_parameters": _flatten_parameters},
        torch.distributed: {
            "new_group": lambda backend, **options: new_group(backend="gloo", group_desc=backend, **options),
            "get_backend": lambda group: group.group_desc,
        },
        threading.Thread: {"_bootstrap_inner": thread_with_rules},
        _native: {"load": lambda name: kernels if name == "cuda" else real_load(name)},
    }
    for owner, attributes in replacements.items():
        for name, value in attributes.items():
            setattr(owner, name, value)
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor() would move its result behind our back
    torch._C._push_on_torch_dispatch_stack(_Rules())
