"""Makes models trace again when loading a weights file changes a layer's regions.

On TensorFlow and JAX, a model's traced train, test and predict functions hold the inference regions
as constants. A layer has no reference to the models that contain it, so it finds them on the call
stack while it is being traced. `torch.compile` needs none of this, because it checks a layer's
attributes at each call.
"""

import sys
import traceback
import weakref

import keras

from keras_pooling.ops import backends

_LOOPS = ("train", "test", "predict")
_BACKEND = keras.backend.backend()
_traced: weakref.WeakValueDictionary[int, keras.Model] = weakref.WeakValueDictionary()


def note_tracing_models() -> None:
    """Remembers each model on the call stack, if this code is being traced."""
    if _BACKEND != "torch" and backends.tracing_namespace([_BACKEND]):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            # Before Python 3.13, reading `f_locals` keeps a frame's variables alive until it
            # returns. So the user's frames are left alone.
            is_keras = str(frame.f_globals.get("__name__")).startswith("keras.")
            if is_keras and issubclass(type(model := frame.f_locals.get("self")), keras.Model):
                _traced[id(model)] = model


def trace_loops_again(state: keras.Variable) -> None:
    """Remakes the traced functions of each remembered model that holds the variable `state`."""
    models = [m for m in _traced.values() if any(variable is state for variable in m.variables)]
    if models and _BACKEND == "jax":
        from keras_pooling.ops.backends.jax import forget_traces

        # A new `jax.jit` of `model.test_step` would reuse the trace of an old one that is still
        # alive. Clearing JAX's caches serves the user's own jitted functions too.
        forget_traces()
        return
    for model in models:
        for loop in _LOOPS:
            if vars(model).get(f"{loop}_function"):
                getattr(model, f"make_{loop}_function")(force=True)
