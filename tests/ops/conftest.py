"""Fixtures that give an adapter, with one of its engines in use."""

import pytest

import keras_pooling
from tests.frameworks import JAX, ROUTES


def _fixture(routes):
    @pytest.fixture(params=routes, ids=[f"{adapter}-{engine}" for adapter, engine in routes])
    def adapter_in_use(request):
        adapter, engine = request.param
        with keras_pooling.use_engine(engine):
            yield adapter

    return adapter_in_use


# Eager JAX compiles each stock op for each shape, so its `portable` engine is tested under `jit`.
_ROUTES = [route for route in ROUTES if route != (JAX, "portable")]
_UNCOMPILED = [(a, engine) for a, engine in _ROUTES if not a.traced and a is not JAX]

route = _fixture(_ROUTES)
uncompiled = _fixture(_UNCOMPILED)
differentiable = _fixture([(a, engine) for a, engine in _UNCOMPILED if a.differentiable])


@pytest.fixture(params=["numba", "portable"])
def engine(request):
    """The two ways through a framework's code: the kernels, and stock ops."""
    with keras_pooling.use_engine(request.param):
        yield request.param
