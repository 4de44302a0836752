"""Two stand-in CUDA devices for a CPU build of torch, which keep CUDA's rules and count what costs time.

A tensor "on a GPU" is a real CPU tensor whose storage carries a device number. Mixing devices, NumPy views,
a Triton launch while another GPU is current, and whatever breaks a capture all raise. A captured graph runs
nothing until it is replayed, and then repeats its operations on the same addresses, so a value or a buffer
that it should not have kept gives wrong results. Triton kernels give way to their twins.
"""

import ctypes
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dualcast.ops import capture
from tests.kernels.twins import TWINS

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FREE |= {aten._unsafe_view, aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_, aten.detach_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SEQUENCES, _CONTAINERS = (tuple, list), (tuple, list, dict)


class _Thread(threading.local):
    current = 0
    ambient = None
    """The GPU of the running torch function, on which its inner operators make their tensors."""
    crossing = False
    graph = None


@contextmanager
def _plainly():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _tensors(tree):
    """Several times quicker than pytree, which would take most of a test's time."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    found = []
    for own in tree if isinstance(tree, _SEQUENCES) else tree.values() if type(tree) is dict else ():
        if isinstance(own, torch.Tensor):
            found.append(own)
        elif isinstance(own, _CONTAINERS):
            found += _tensors(own)
    return found


@cache
def _reads_values(operator):
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))


def _gpu(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def _place(tree, gpu):
    for tensor in _tensors(tree):
        tensor.untyped_storage().gpu = gpu
    return tree


class Machine:
    """`counts` has launches (kernels and copies outside graphs), replays, nodes (inside), waits, captures."""

    def __init__(self, capability=(9, 0), memory=2**26):
        self.capability, self.memory = capability, memory
        self.counts, self.thread, self.capturing = Counter(), _Thread(), threading.Lock()

    @contextmanager
    def installed(self):
        """In place for this thread. Any other thread must enter `modes` itself."""
        machine, streams, run_backward = self, {}, torch.autograd._engine_run_backward

        def exchange(index):
            before, machine.thread.current = machine.thread.current, index
            machine.thread.current = before if index < 0 else index
            return before

        def backward(*arguments, **options):
            with (
                _Functions(machine),
                torch.cuda.device(-1 if (gpu := machine.thread.ambient) is None else gpu),
            ):
                return run_backward(*arguments, **options)

        def grouped(lists, *options, group=torch._C._group_tensors_by_device_and_dtype):
            return {(own[0][0][0].device, dtype): own for (_, dtype), own in group(lists, *options).items()}

        cuda = {
            "_lazy_init": lambda: None,
            "_exchange_device": exchange,
            "_maybe_exchange_device": exchange,
            "device_count": lambda: 2,
            "current_device": lambda: machine.thread.current,
            "get_device_capability": lambda device=None: machine.capability,
            "get_device_name": lambda device=None: "stand-in",
            "get_device_properties": lambda device: SimpleNamespace(total_memory=machine.memory),
            "synchronize": lambda device=None: machine.wait(),
            "Stream": lambda device=None: SimpleNamespace(gpu=machine.index(device or "cuda")),
            "stream": lambda stream: torch.cuda.device(stream.gpu),
            "current_stream": lambda: machine.thread.current,
            "default_stream": lambda: machine.thread.current,
            "is_current_stream_capturing": lambda: bool(machine.thread.graph),
            "CUDAGraph": lambda: _Graph(machine),
            "graph": lambda graph, pool=None, stream=None, capture_error_mode="global": graph.capture(
                stream or streams.setdefault("torch's own", torch.cuda.Stream())
            ),
        }
        with pytest.MonkeyPatch.context() as patch, self.modes():
            for name, value in cuda.items():
                patch.setattr(torch.cuda, name, value)
            patch.setattr(torch.autograd, "_engine_run_backward", backward)
            patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)
            # Checkpointing compares devices from inside an operator, where it would see the real ones.
            patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda own: own.shape)
            for (module, name), twin in TWINS.items():
                patch.setattr(import_module(f"dualcast.kernels.{module}"), name, self._launcher(twin))
            try:
                yield self
            finally:
                capture._site.cache_clear()

    @contextmanager
    def modes(self):
        with _Functions(self), _Operators(self):
            yield

    @contextmanager
    def counting(self):
        """Yields a Counter that holds the block's counts once it ends."""
        before, gained = self.counts.copy(), Counter()
        yield gained
        gained.update(self.counts - before)

    def adopt(self, backbone, gpu):
        """Declare that a quantised backbone, with the scales that bitsandbytes keeps aside, is on a GPU."""
        for module in (*backbone.modules(), backbone.text_head):
            weights = list(module.parameters(recurse=False))
            holders = [
                module,
                getattr(module, "state", None),
                *(getattr(own, "quant_state", None) for own in weights),
            ]
            with _plainly():
                _place([weights, [vars(own) for own in holders if own is not None]], gpu)
        return backbone

    def index(self, device):
        device = torch.device(device)
        return (
            None if device.type != "cuda" else self.thread.current if device.index is None else device.index
        )

    def wait(self):
        if self.thread.graph:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.counts["waits"] += 1

    def cross(self, non_blocking):
        """A copy between devices. From pageable memory, not even one that does not block can be captured."""
        self.counts["launches"] += 1
        if self.thread.graph or not non_blocking:
            self.wait()

    def launch(self, gpu, function, arguments, options):
        graph = self.thread.graph
        for tensor in _tensors((arguments, options)):
            if getattr(tensor.untyped_storage(), "graph", None) not in (None, id(graph)):
                raise RuntimeError("a tensor in the graphs' shared pool is used outside its own graph")
        if graph:
            return graph.record(gpu, function, arguments, options)
        self.counts["launches"] += 1
        return _place(function(*arguments, **options), gpu)

    def _launcher(self, twin):
        def launch(*arguments, **options):
            with _plainly():
                tensors = _tensors((arguments, options))
                if {_gpu(tensor) for tensor in tensors} != {self.thread.current}:
                    raise RuntimeError(
                        f"{twin.__name__} is launched on cuda:{self.thread.current}, not its own"
                    )
                # head_grouped alone takes strides, those of its matrices.
                assert all(own.is_contiguous() or twin.__name__ == "head_grouped" for own in tensors)
                return self.launch(self.thread.current, torch.no_grad()(twin), arguments, options)

        return launch


class _Graph:
    def __init__(self, machine):
        self._machine, self._steps, self._outside = machine, [], {}

    def pool(self):
        return None

    @contextmanager
    def capture(self, stream):
        machine, self._gpu, self._before = self._machine, stream.gpu, []
        if not machine.capturing.acquire(blocking=False):
            raise RuntimeError("only one capture may be under way in a process")
        machine.counts["captures"] += 1
        machine.thread.graph = self
        try:
            yield
        finally:
            machine.thread.graph = None
            with _plainly():
                for storage, values in self._before:
                    storage.copy_(values)
            del self._before
            machine.capturing.release()

    def record(self, gpu, function, arguments, options):
        if gpu != self._gpu:
            raise RuntimeError(f"work on cuda:{gpu} is missed by a capture on cuda:{self._gpu}")
        addresses = tree_map_only(torch.Tensor, self._address, (arguments, options))
        results = function(*arguments, **options)
        fresh = [(at, own) for at, own in enumerate(_tensors(results)) if _gpu(own) is None]
        for _, tensor in fresh:
            self.adopt(tensor)
        self._steps.append((function, *addresses, [(at, own.detach()) for at, own in fresh]))
        return results

    def adopt(self, tensor):
        _place(tensor, self._gpu).untyped_storage().graph = id(self)

    def _address(self, tensor):
        """A graph does not keep alive what was made outside it."""
        storage = tensor.untyped_storage()
        if _gpu(tensor) is None or hasattr(storage, "graph") or not storage.nbytes():
            return tensor.detach() if _gpu(tensor) is not None else tensor.clone()
        if (at := storage.data_ptr()) not in self._outside:
            memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(at), dtype=torch.uint8)
            self._outside[at] = weakref.ref(storage), memory.untyped_storage()
            self._before.append((storage, storage.clone()))
            if not tensor.is_floating_point():
                memory.zero_()  # CUDA reads no index while it captures, so none may be out of range here.
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._outside[at][1], *view)

    def replay(self):
        if any(alive() is None for alive, _ in self._outside.values()):
            raise RuntimeError("a graph reads memory that has been freed")
        self._machine.counts.update(replays=1, nodes=len(self._steps))
        with _plainly(), torch.no_grad():
            for function, arguments, options, fresh in self._steps:
                results = _tensors(function(*arguments, **options))
                for at, tensor in fresh:
                    tensor.copy_(results[at])


class _Functions(TorchFunctionMode):
    """What Python sees of devices."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, arguments=(), options=None):
        machine, name, options = self.machine, function.__name__, dict(options or {})
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            if asked in ("device", "is_cuda", "is_cpu") and (gpu := _gpu(arguments[0])) is not None:
                return torch.device("cuda", gpu) if asked == "device" else asked == "is_cuda"
            return function(*arguments)
        own = next((gpu for gpu in map(_gpu, _tensors(arguments)) if gpu is not None), None)
        if name in ("to", "cpu", "cuda"):
            return self._to(arguments[0], *arguments[1:] if name == "to" else [name], **options)
        if own is not None and name == "numpy" and options.get("force"):
            return self._to(arguments[0], "cpu").numpy(force=True)
        if own is not None and name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if own is not None and name == "get_device":
            return own
        if own is not None and name == "tolist":
            return self._to(arguments[0], "cpu").tolist()
        if name == "__deepcopy__":
            with _plainly():
                return _place(function(*arguments), own)

        gpu, is_named = own, options.get("device") is not None and name != "_parse_to"
        if is_named and (gpu := machine.index(options["device"])) is not None:
            options["device"] = "cpu"
        if name in ("tensor", "new_tensor", "as_tensor") and gpu is not None:
            return self._to(function(*arguments, **options), torch.device("cuda", gpu))
        before, machine.thread.ambient = machine.thread.ambient, gpu
        try:
            results = function(*arguments, **options)
        finally:
            machine.thread.ambient = before
        return _place(results, gpu) if is_named else results

    def _to(self, tensor, *arguments, copy=False, **options):
        machine, own = self.machine, _gpu(tensor)
        device, dtype, non_blocking, form = torch._C._nn._parse_to(*arguments, **options)
        gpu = _gpu(arguments[0]) if _tensors(arguments) else own if device is None else machine.index(device)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        if gpu == own:
            return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=form or torch.preserve_format)
        machine.cross(non_blocking)
        machine.thread.crossing = True
        try:
            return _place(tensor.to(dtype or tensor.dtype, copy=True), gpu)
        finally:
            machine.thread.crossing = False


class _Operators(TorchDispatchMode):
    """What each operator may mix, and what it costs."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, arguments, options or {})

    def _run(self, operator, arguments, options):
        machine, kind, tensors = self.machine, operator.overloadpacket, _tensors((arguments, options))
        gpus = {_gpu(tensor) for tensor in tensors} if tensors else {machine.thread.ambient}
        if gpus == {None} or operator.is_view or machine.thread.crossing:
            return operator(*arguments, **options)
        if kind is aten.copy_ and len(gpus) > 1:
            machine.cross(len(arguments) > 2 and arguments[2])
            return operator(*arguments, **options)

        (gpu, *others), on_host = gpus - {None}, [own for own in tensors if _gpu(own) is None]
        is_target = (
            bool(tensors) and _gpu(tensors[0]) is None and (kind in _INDEXING or operator._schema.is_mutable)
        )
        if others or is_target or (kind not in _INDEXING and any(own.ndim for own in on_host)):
            raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
        if kind in _INDEXING:
            if on_host or any(own.dtype == torch.bool for own in _tensors(arguments[1])):
                machine.wait()
        elif _reads_values(operator) and options.get("output_size") is None:
            machine.wait()
        if kind in _FREE:
            result = operator(*arguments, **options)
            if _gpu(result) is None and machine.thread.graph:
                machine.thread.graph.adopt(result)
            return _place(result, gpu)
        return machine.launch(
            gpu, _wide_product if operator is aten.mm.dtype else operator, arguments, options
        )


def _wide_product(left, right, dtype):
    assert left.dtype == right.dtype
    return left.to(dtype) @ right.to(dtype)
