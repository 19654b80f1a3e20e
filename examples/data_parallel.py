"""Trains a network with 2-D and 3-D pooling on two CPU replicas.

    KERAS_BACKEND=jax        python examples/data_parallel.py              # DataParallel
    KERAS_BACKEND=tensorflow python examples/data_parallel.py              # MirroredStrategy
    KERAS_BACKEND=tensorflow python examples/data_parallel.py --processes  # multi-worker
    KERAS_BACKEND=torch      python examples/data_parallel.py              # DDP on gloo

The pooling layers need no set-up. Every replica draws the same regions at each step,
and the weights come out as on one device.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time

import keras
import numpy as np

from keras_pooling import layers

REPLICAS, BATCH, EPOCHS = 2, 16, 3


def clips():
    """Noisy 3-D clips, labelled by which half is brighter."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4 * BATCH, 4, 12, 12, 2)).astype("float32")
    y = rng.integers(2, size=len(x))
    x[y == 0, :, :6] += 1
    x[y == 1, :, 6:] += 1
    return x, y


def network():
    keras.utils.set_random_seed(0)  # each process must start from the same weights and draws
    model = keras.Sequential(
        [
            keras.Input((4, 12, 12, 2)),
            keras.layers.Dense(8),
            layers.FractionalMaxPooling3D((2, 1.4, 1.4), overlapping=True),
            layers.ChannelMaxPooling(2),
            layers.AveragePooling3D((2, 3, 3), 1, padding=(0, 1, 1)),
            keras.layers.Reshape((8, 8, 4)),
            layers.MaxPooling2D(2, 1, dilation_rate=2),
            layers.FractionalAveragePooling2D(1.5, pseudo_random=True),
            keras.layers.Flatten(),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.02), "sparse_categorical_crossentropy")
    return model


def fit(model, x, y, batch_size=BATCH):
    model.fit(x, y, batch_size, EPOCHS, shuffle=False, verbose=2)
    return model


def jax_data_parallel():
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    return fit(network(), *clips())


def mirrored():
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * REPLICAS
    )
    with tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(REPLICAS)]).scope():
        model = network()
    return fit(model, *clips())


def multi_worker(rank, addresses):
    import tensorflow as tf

    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112 (gRPC reads it in lower case)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = network()
        model.optimizer.build(model.trainable_weights)
    # Keras 3.16's `fit` fails under this strategy for any model, so the steps are run from here.
    step = tf.function(lambda batch: strategy.run(model.train_step, (batch,)))
    batches = tf.data.Dataset.from_tensor_slices(clips()).batch(BATCH).repeat(EPOCHS)
    for batch in strategy.experimental_distribute_dataset(batches):
        logs = step(batch)
    print(f"worker {rank}: mean loss {float(logs['loss']):.4f}")
    return model


def ddp(rank, addresses):
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group(
        "gloo", f"tcp://{addresses[0]}", rank=rank, world_size=REPLICAS
    )
    x, y = clips()
    # `fit` wraps the model in DistributedDataParallel once there is a process group.
    model = fit(network(), x[rank::REPLICAS], y[rank::REPLICAS], BATCH // REPLICAS)
    torch.distributed.destroy_process_group()
    return model


def launch_workers(arguments):
    """Runs this script once for each replica, on free loopback ports. Says whether any failed."""
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(REPLICAS)]
    addresses = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    for probe in probes:
        probe.close()
    command = [sys.executable, __file__, *arguments, "--addresses", *addresses]
    workers = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(REPLICAS)]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return any(codes)
    finally:
        for worker in workers:  # a lone survivor would wait for its peer for ever
            worker.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", action="store_true", help="TensorFlow: two workers")
    parser.add_argument("--save", help="a .npz file for the trained weights")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--addresses", nargs="+", help=argparse.SUPPRESS)
    args, backend = parser.parse_args(), keras.backend.backend()
    if backend == "jax":
        model = jax_data_parallel()
    elif backend == "tensorflow" and not args.processes:
        model = mirrored()
    elif args.rank is None:
        sys.exit(launch_workers(sys.argv[1:]))
    else:
        model = (ddp if backend == "torch" else multi_worker)(args.rank, args.addresses)
    if args.save and not args.rank:
        np.savez(args.save, *model.get_weights())


if __name__ == "__main__":
    main()
