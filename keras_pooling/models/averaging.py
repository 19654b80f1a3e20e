"""Test-time averaging over several draws of the fractional layers' regions."""

import dataclasses
import warnings
from typing import Any

import keras

from keras_pooling.layers.averaged import Averaged
from keras_pooling.layers.base import Pooling
from keras_pooling.layers.seeding import SeededPooling
from keras_pooling.layers.traversal import layers_within, overridden_predict_methods
from keras_pooling.ops import routing
from keras_pooling.ops.core import arguments
from keras_pooling.ops.inputs import seeds

_CACHE_ATTRIBUTE = "_keras_pooling_ensemble"
"""The model attribute that caches its last compiled ensemble, so that both are freed together."""


def _check(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise arguments.argument_error("model", "must be a Keras model", model, TypeError)
    if own := overridden_predict_methods(model):
        rule = (
            f"has a `{own[0]}` of its own, which an ensemble would skip. Do that work yourself, "
            "and pass `keras.Model(x, model(x))` with a `keras.Input` as `x`"
        )
        raise arguments.argument_error("model", rule, model, TypeError)


def _warn_unless_it_draws(model: keras.Layer) -> None:
    within = layers_within(model)
    may_gain_layers = not (model.built or isinstance(model, keras.Sequential))
    if not (
        may_gain_layers or any(isinstance(x, SeededPooling) and x._windows_vary for x in within)
    ):
        warnings.warn(
            f"Model {model.name!r} holds no fractional layer that draws its regions, so all passes "
            "give the same result. Use a fractional layer of `keras_pooling.layers`, without "
            "`deterministic` or `boundaries`. An ensemble cannot vary a direct call of an op.",
            stacklevel=3,
        )


def ensemble(model: keras.Model, passes: int = 12, *, seed: int = 0) -> keras.Model:
    """Returns a model that computes the same mean as `predict_averaged`.

    You can compile, evaluate, save, export or convert it. It shares the weights of `model`, and its
    graph calls `model` once for each pass.

    Args:
        model: A Keras model.
        passes: The number of draws.
        seed: An int in `[0, 2**31)` that picks the draws.

    Returns:
        A model that is not yet compiled, with the same inputs and structure of outputs. It is
        Functional if `model` has an `Input`.

    Example:
        >>> import keras, keras_pooling
        >>> pooling = keras_pooling.layers.FractionalMaxPooling1D(1.5)
        >>> keras_pooling.ensemble(keras.Sequential([keras.Input((9, 1)), pooling])).output_shape
        (None, 6, 1)
    """
    _check(model)
    _warn_unless_it_draws(model)
    name = f"{model.name}_ensemble"
    if not getattr(model, "inputs", None):
        return Averaged(model, passes, seed, name=name)
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    outputs = Averaged(model, passes, seed)(inputs)
    return keras.Model(inputs, _named_as(model, outputs), name=name)


def _named_as(model: keras.Model, outputs: Any) -> Any:
    """Gives the outputs the model's output names, since losses and targets may be keyed by them."""
    names, flat = getattr(model, "output_names", []), keras.tree.flatten(outputs)
    if len({*names} - {x.name for x in model.inputs}) != len(flat):
        return outputs
    named = [keras.layers.Identity(name=name, dtype=y.dtype)(y) for name, y in zip(names, flat)]
    return keras.tree.pack_sequence_as(outputs, named)


@dataclasses.dataclass
class _CachedEnsemble:
    """A cached ensemble. It is not a tuple, because Keras would look inside one and save it."""

    cache_key: list[Any]
    averaged: Averaged


def _compiled(model: keras.Layer, passes: int, seed: int) -> Averaged:
    """Returns a cached ensemble with the model's `run_eagerly` and `jit_compile` settings.

    The ensemble is traced again whenever `model.predict` would be.
    """
    if not isinstance(model, keras.Model):
        return Averaged(model, passes, seed)
    # `predict_function` is part of the cache key, because `compile` replaces it. Keras creates it
    # only on first use, so it is created here.
    model.make_predict_function()
    within = layers_within(model)
    options = {"run_eagerly": model.run_eagerly, "jit_compile": model.jit_compile}
    cache_key = [passes, seed, options, routing.requested(), model.predict_function, within]
    cache_key += [layer.get_config() for layer in within if isinstance(layer, Pooling)]
    cached = vars(model).get(_CACHE_ATTRIBUTE)
    if cached is None or cached.cache_key != cache_key:
        cached = vars(model)[_CACHE_ATTRIBUTE] = _CachedEnsemble(
            cache_key, Averaged(model, passes, seed)
        )
        cached.averaged.compile(optimizer=None, **options)
    return cached.averaged


def predict_averaged(
    model: keras.Model,
    x: Any,
    passes: int = 12,
    *,
    batch_size: int = 32,
    seed: int = 0,
    verbose: int | str = "auto",
) -> Any:
    """The mean prediction over several draws of every fractional layer's regions.

    Only the regions vary: dropout and batch normalisation stay in inference mode, a layer with
    `deterministic=True` keeps its regions, and the model is left as it was. It runs as
    `model.predict` does, and a later call with the same `passes` and `seed` compiles nothing.
    All passes are compiled into one program, so more passes need more time to compile and more
    memory for each batch.

    Args:
        model: A Keras model.
        x: Anything that `model.predict` takes. It is read once.
        passes: The number of draws.
        batch_size: As in `model.predict`. It does not change the result.
        seed: An int in `[0, 2**31)` that picks the draws.
        verbose: As in `model.predict`; shows a progress bar by default.

    Returns:
        NumPy arrays in the structure of the model's outputs, in float32 unless those are float64.

    Example:
        >>> import keras, keras_pooling, numpy as np
        >>> model = keras.Sequential([keras_pooling.layers.FractionalMaxPooling1D(1.5)])
        >>> keras_pooling.predict_averaged(model, np.ones((4, 9, 1)), verbose=0).shape
        (4, 6, 1)
    """
    _check(model)
    batch_size = arguments.size("batch_size", batch_size)
    averaged = _compiled(model, arguments.size("passes", passes), seeds.number(seed))
    _warn_unless_it_draws(model)
    # On JAX, `predict` removes the values from the variables while it runs, and does not put them
    # back if it is interrupted. So they are copied first.
    at_risk = model.variables if keras.backend.backend() == "jax" else []
    backups = [keras.ops.copy(variable.value) for variable in at_risk]
    try:
        return averaged.predict(x, batch_size=batch_size, verbose=verbose)
    except BaseException:
        for variable, value in zip(at_risk, backups):
            variable.assign(value)
        raise
