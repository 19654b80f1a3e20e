"""One way to call an op on each framework. An adapter takes and returns NumPy arrays.

`call(function, *arrays)` gives a list of results, and `vjp(function, dy, x, *others)` gives the
results and the gradient of the first with respect to `x`. `function` takes the framework's tensors.
A framework is imported when its adapter is first used, and nothing here needs pytest.
"""

import contextlib
import functools
import importlib

import ml_dtypes
import numpy as np

CPU_ENGINES = ("numpy", "numba", "portable")


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


class NumPy:
    name = "numpy"
    differentiable = False
    has_arrays = True
    """As opposed to a framework's tensors."""
    traced = False
    engines = ("numpy", "numba")
    """The CPU engines that can serve it, less any that is the same code as another."""

    def __init__(self, device="cpu", mode="eager"):
        self.device, self.mode, self.traced = device, mode, mode != "eager"

    def __repr__(self):
        parts = self.name, self.mode, self.device
        return "-".join(str(part) for part in parts if part not in ("eager", "cpu"))

    @functools.cached_property
    def module(self):
        return importlib.import_module(self.name)

    def tensor(self, x):
        return np.array(x)

    def array(self, x):
        """Also checks that `x` is of this framework and on this device."""
        assert type(x) is np.ndarray, type(x)
        return x

    def compiled(self, function):
        return function

    def scope(self, arrays):
        """What has to hold while these arrays are in use."""
        return contextlib.nullcontext()

    def call(self, function, *arrays):
        with self.scope(arrays):
            tensors = [self.tensor(a) for a in arrays]
            results = [self.array(y) for y in _listed(self.compiled(function)(*tensors))]
            for given, tensor in zip(arrays, tensors):
                assert self.array(tensor).tobytes() == given.tobytes(), "an input was changed"
            return results

    def vjp(self, function, dy, x, *others):
        def both(dy, x, *others):
            results, dx = self.pull(lambda x: _listed(function(x, *others)), x, dy)
            return [*results, dx]

        *results, dx = self.call(both, dy, x, *others)
        return results, dx

    def pull(self, function, x, dy):
        """`function(x)`, which is a list, and the first result's gradient. All are tensors."""
        raise NotImplementedError(f"{self} has no gradients")


class CuPy(NumPy):
    name = "cupy"
    engines = ()

    def __init__(self, device="cuda"):
        super().__init__(device)

    def tensor(self, x):
        return self.module.asarray(x)

    def array(self, x):
        assert isinstance(x, self.module.ndarray), type(x)
        return x.get()


class TensorFlow(NumPy):
    """`mode` is "eager", "graph" or "xla"; `device` is "cpu" or "gpu"."""

    name = "tensorflow"
    has_arrays = False
    differentiable = True

    @property
    def engines(self):
        return ("portable",) if self.mode == "xla" else CPU_ENGINES

    def tensor(self, x):
        return self.module.constant(x)

    def array(self, x):
        assert isinstance(x, self.module.Tensor), type(x)
        return np.asarray(x.numpy())

    def compiled(self, function):
        if not self.traced:
            return function
        return self.module.function(function, jit_compile=self.mode == "xla", autograph=False)

    def scope(self, arrays):
        return self.module.device(self.device)

    def pull(self, function, x, dy):
        with self.module.GradientTape() as tape:
            tape.watch(x)
            results = function(x)
        dx = tape.gradient(results[0], x, dy, unconnected_gradients="zero")
        return results, self.module.convert_to_tensor(dx)


class Jax(NumPy):
    """`mode` is "eager" or "jit"; `device` is "cpu" or "gpu"."""

    name = "jax"
    has_arrays = False
    differentiable = True
    engines = CPU_ENGINES

    def tensor(self, x):
        return self.module.device_put(np.array(x), self.module.devices(self.device)[0])

    def array(self, x):
        assert isinstance(x, self.module.Array), type(x)
        assert x.devices() == {self.module.devices(self.device)[0]}, x.devices()
        return np.asarray(x)

    def compiled(self, function):
        # A new function each time, or JAX would reuse a trace that was made for another engine.
        return self.module.jit(lambda *args: function(*args)) if self.traced else function

    def scope(self, arrays):
        home = self.module if hasattr(self.module, "enable_x64") else self.module.experimental
        return home.enable_x64(any(a.dtype.itemsize == 8 for a in arrays))

    def pull(self, function, x, dy):
        def split(x):
            y, *rest = function(x)
            return y, rest

        y, backward, rest = self.module.vjp(split, x, has_aux=True)
        return [y, *rest], backward(dy)[0]


class Torch(NumPy):
    """`device` is "cpu" or "cuda"."""

    name = "torch"
    has_arrays = False
    differentiable = True
    engines = CPU_ENGINES

    def tensor(self, x):
        if x.dtype == ml_dtypes.bfloat16:
            return self.tensor(x.view(np.int16)).view(self.module.bfloat16)
        return self.module.from_numpy(np.array(x)).to(self.device)

    def array(self, x):
        assert isinstance(x, self.module.Tensor), type(x)
        assert x.device.type == self.module.device(self.device).type, x.device
        if x.dtype == self.module.bfloat16:
            return self.array(x.detach().view(self.module.int16)).view(ml_dtypes.bfloat16)
        return x.detach().cpu().numpy()

    def pull(self, function, x, dy):
        x = x if x.requires_grad else x.detach().requires_grad_()
        results = function(x)
        if not results[0].requires_grad:
            return results, self.module.zeros_like(x)
        (dx,) = self.module.autograd.grad(
            results[0], x, dy, create_graph=True, materialize_grads=True
        )
        return results, dx


NUMPY, TENSORFLOW, JAX, TORCH = EAGER = NumPy(), TensorFlow(), Jax(), Torch()
GRAPH, XLA, JIT = TRACED = TensorFlow(mode="graph"), TensorFlow(mode="xla"), Jax(mode="jit")
ADAPTERS = (*EAGER, *TRACED)
ROUTES = [(adapter, engine) for adapter in ADAPTERS for engine in adapter.engines]
"""Every way to a kernel on the CPU."""
