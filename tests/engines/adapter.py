"""Lets the conformance cases, gradients included, run on one engine with no framework."""

import contextlib
from unittest import mock

from keras_pooling.ops import routing
from keras_pooling.ops.backends import numpy as numpy_backend
from keras_pooling.ops.core.primitives import Primitive
from tests import conformance
from tests.frameworks import NumPy

SINGLE_PRIMITIVE_OPS = tuple(op for op in conformance.OPS if op not in ("lp_pool", "blur_pool"))


class Engine(NumPy):
    """`run(primitive, windows, operands, runtime tables)` takes and gives NumPy arrays."""

    differentiable = True

    def __init__(self, name, run):
        super().__init__()
        self.name, self.run = name, run

    @contextlib.contextmanager
    def scope(self, arrays):
        """The engine gets even wide windows whole, as it does on a GPU or with indices."""
        self.spy = mock.Mock(side_effect=self.run)
        with (
            mock.patch.object(numpy_backend, "run", lambda xp, route, *rest: self.spy(*rest)),
            mock.patch.object(routing, "passes", lambda context, work, _: [work.windows]),
        ):
            yield

    def pull(self, function, x, dy):
        results = function(x)
        primitive, windows, (_, *winners), runtime_tables = self.spy.call_args.args
        if primitive.derivative is Primitive.GATHER:
            y, *winners = self.run(Primitive.ARGMAX, windows, [x], runtime_tables)
            if not windows.skip_nans:
                (picked,) = self.run(Primitive.GATHER, windows, [x, *winners], runtime_tables)
                conformance.agree(f"{self}: pick", picked, y)
        return results, self.run(primitive.transpose, windows, [dy, *winners], runtime_tables)[0]

    def check(self, case):
        conformance.check(case, self, gradient=case.op in SINGLE_PRIMITIVE_OPS)
