"""Training with `jit_compile=True`: XLA on TensorFlow and JAX, `torch.compile` on torch."""

import contextlib
import functools

import keras
import numpy as np

from keras_pooling import layers, predict_averaged, use_engine
from tests.keras.export import zoo

BACKEND = keras.backend.backend()
X = zoo.sample((4, *zoo.SIZES[2], zoo.CHANNELS))


@contextlib.contextmanager
def no_compiling(model):
    """Fails if a training step inside needs another program than the last one before."""
    if BACKEND == "jax":
        import jax

        with jax.no_tracing():
            yield
    elif BACKEND == "torch":
        import torch

        with torch.compiler.set_stance("fail_on_recompile"):
            yield
    else:  # XLA compiles again, with no new trace, if it took the seed's state for a constant
        import tensorflow as tf

        call = tf.function(lambda x: model(x, training=True), jit_compile=True)
        before = call.experimental_get_compiler_ir(X)("hlo")
        yield
        assert call.experimental_get_compiler_ir(X)("hlo") == before


def network():
    if BACKEND != "torch":
        return zoo.segnet()
    keras.utils.set_random_seed(0)  # `torch.compile` takes seconds over each Keras layer
    x = keras.Input(X.shape[1:])
    pool = layers.FractionalMaxPooling2D(1.5, return_indices=True)
    return keras.Model(x, layers.MaxUnpooling2D()([*pool(keras.layers.Dense(4)(x)), x]))


def step(model):
    model.reset_metrics()
    return float(model.train_on_batch(X, X))


def without_a_cpp_compiler(monkeypatch):
    if BACKEND == "torch":  # the same graphs, without a minute in the C++ compiler
        import torch

        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def test_encoder_and_decoder_train_on_fresh_regions_without_compiling_again(monkeypatch):
    without_a_cpp_compiler(monkeypatch)
    plain, compiled = network(), network()
    plain.compile(keras.optimizers.SGD(0.1), "mse")
    compiled.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    assert compiled.jit_compile
    with use_engine("numpy"):
        wanted = [step(plain) for _ in range(6)]
    losses = [step(compiled) for _ in range(2)]
    with no_compiling(compiled):
        losses += [step(compiled) for _ in range(4)]
    np.testing.assert_allclose(losses, wanted, rtol=1e-4)
    assert losses[-1] < losses[0]
    assert compiled.layers[2].seed_generator.state.numpy()[1] == 6


def test_averaging_runs_under_the_compiler(monkeypatch):
    without_a_cpp_compiler(monkeypatch)
    model = keras.Sequential([keras.Input(X.shape[1:]), layers.FractionalMaxPooling2D(1.5)])
    model.compile(run_eagerly=True, jit_compile=False)
    wanted = predict_averaged(model, X, 2, verbose=0)
    model.compile(jit_compile=True)
    np.testing.assert_allclose(predict_averaged(model, X, 2, verbose=0), wanted, atol=1e-6)
