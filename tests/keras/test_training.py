"""Training: on the kernels, at changing sizes, and with a penalty on the gradient."""

import keras
import numpy as np

from keras_pooling import layers, ops
from keras_pooling.ops.core.primitives import Primitive
from tests import spies
from tests.keras.catalogue import host, tied


def test_fit_runs_the_numba_kernels_forward_and_backward():
    calls = []
    model = keras.Sequential(
        [
            keras.Input((11, 11, 2)),
            keras.layers.Dense(4),
            layers.FractionalMaxPooling2D(1.4, overlapping=True),
            layers.FractionalAveragePooling2D(1.4),
        ]
    )
    model.compile("sgd", "mse")
    with spies.kernel_runs(calls.append):
        model.fit(tied((6, 11, 11, 2)), tied((6, 5, 5, 4)), batch_size=2, verbose=0)
    assert (
        calls
        == [Primitive.ARGMAX, Primitive.SUM, Primitive.SUM_TRANSPOSE, Primitive.SCATTER_ADD] * 3
    )


class Own(keras.Layer):
    """A user's layer, which knows nothing of training."""

    def call(self, x):
        return ops.max_pool(x, 2)


def test_every_loop_of_keras_runs_the_kernels_from_a_layer_of_the_users():
    model = keras.Sequential([keras.Input((8, 2)), keras.layers.Dense(4), Own()])
    model.compile("sgd", "mse")
    x, y = tied((5, 8, 2)), tied((5, 4, 4))
    model(x)  # on torch, building runs the layer
    for loop, arguments, wanted in [
        (model.fit, (x, y), [Primitive.ARGMAX, Primitive.SCATTER_ADD]),
        (model.evaluate, (x, y), [Primitive.MAX]),
        (model.predict, (x,), [Primitive.MAX]),
    ]:
        calls = []
        with spies.kernel_runs(calls.append):
            loop(*arguments, batch_size=3, verbose=0)
        assert calls[-2 * len(wanted) :] == wanted * 2


def test_one_model_serves_two_sizes_in_training_and_inference():
    inputs = keras.Input((None, None, 3))
    x = keras.layers.Dense(3, use_bias=False, kernel_initializer="identity", name="mix")(inputs)
    x = layers.FractionalMaxPooling2D(1.5, overlapping=True, seed=1, inference="drawn")(x)
    values, indices = layers.MaxPooling2D(3, 2, "same", return_indices=True)(x)
    x = layers.MaxUnpooling2D()([values, indices, x])
    x = layers.AveragePooling2D(2, 1, 1, dilation_rate=2, ceil_mode=True)(x)
    x = layers.FractionalAveragePooling2D(1.3, pseudo_random=True, seed=2, inference="drawn")(x)
    x = layers.AdaptiveMaxPooling2D((9, 5))(layers.LpPooling2D(2)(x))
    model = keras.Model(inputs, layers.SpatialPyramidPooling2D((1, 2), "average")(x))
    model.compile(keras.optimizers.SGD(0.01), "mse")

    def expected(x, draw):
        x = x @ host(model.get_layer("mix").kernel)
        x = ops.fractional_max_pool(x, 1.5, overlapping=True, seed=(1, draw))
        x = ops.max_unpool(*ops.max_pool(x, 3, 2, "same", return_indices=True), x.shape[1:3])
        x = ops.average_pool(x, 2, 1, 1, dilation_rate=2, ceil_mode=True)
        x = ops.fractional_average_pool(x, 1.3, pseudo_random=True, seed=(2, draw))
        x = ops.adaptive_max_pool(ops.lp_pool(x, 2), (9, 5))
        return np.hstack([ops.adaptive_average_pool(x, n).reshape(len(x), -1) for n in (1, 2)])

    # TensorFlow meets the second size with a graph that leaves all sizes open.
    for step, shape in enumerate([(3, 32, 32, 3), (4, 45, 60, 3), (3, 32, 32, 3)]):
        x, kernel = tied(shape, step), model.get_layer("mix").kernel
        kernel.assign(np.eye(3))  # keeps ties exact
        np.testing.assert_allclose(model.predict_on_batch(x), expected(x, 0), rtol=1e-5)
        square = np.mean(expected(x, step) ** 2)
        loss = model.train_on_batch(x, np.zeros((len(x), 15)))
        model.reset_metrics()
        np.testing.assert_allclose(loss, square, rtol=1e-5)
        # Each channel's output scales with its entry on the diagonal.
        np.testing.assert_allclose(3 - np.trace(host(kernel)), 0.01 * 2 * square, rtol=1e-4)


def slope(function, x):
    """The gradient of `sum(function(x))`, itself differentiable, in the backend's own way."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(lambda x: function(x).sum())(x)
    if keras.backend.backend() == "torch":
        import torch

        x = x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


class Penalised(keras.Model):
    """Gives the norm of a critic's gradient, so all that the critic learns is of second order."""

    def __init__(self, critic):
        super().__init__()
        self.critic = critic
        self.built = True

    def call(self, x, training=False):
        slopes = slope(lambda x: self.critic(x, training=training), x)
        return keras.ops.sqrt(keras.ops.sum(slopes * slopes, (1, 2, 3)))


def test_gradient_penalty_critic_trains():
    keras.utils.set_random_seed(0)
    critic = keras.Sequential(
        [
            keras.Input((12, 12, 2)),
            keras.layers.Dense(8, "tanh", use_bias=False),
            layers.ChannelMaxPooling(2),
            layers.MaxPooling2D(2, 1),
            layers.FractionalMaxPooling2D(1.4, overlapping=True),
            layers.FractionalAveragePooling2D(1.4, deterministic=True),
            layers.AveragePooling2D(2, padding="same"),
            layers.SpatialPyramidPooling2D((1, 2)),
            keras.layers.Dense(1, use_bias=False),
        ]
    )
    before = critic.get_weights()
    model = Penalised(critic)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    history = model.fit(tied((8, 12, 12, 2)) / 12, np.full(8, 3.0), epochs=30, verbose=0)
    losses = history.history["loss"]
    assert losses[-1] < losses[0] / 10
    assert len(critic.get_weights()) == len(before) > 0
    assert all(np.abs(new - old).max() > 0.1 for new, old in zip(critic.get_weights(), before))
    assert host(critic.layers[3].seed_generator.state)[1] == 30
