"""Train a classifier on scikit-learn's handwritten digits, data-parallel over several replicas.

Under `poprun`, the replicas are shared out among several processes.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import popdist
import popxl
from popxl import ops

BATCH, LEARNING_RATE = 64, 0.3
SHAPES = {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}


def model(w, images):
    return ops.relu(images @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]


def loss_of(w, images, labels):
    return ops.cross_entropy(model(w, images), labels)


def build_training_step(ir, rng):
    """Add one step of SGD to `ir`. Shapes are those of one replica."""
    rows = BATCH // ir.replication_factor
    with ir.main_graph:
        weights = {
            name: popxl.variable(rng.normal(0, 0.1, shape), name=name)
            for name, shape in SHAPES.items()
        }
        image_stream = popxl.h2d_stream((rows, 64), popxl.float32, "images")
        label_stream = popxl.h2d_stream((rows,), popxl.int32, "labels")
        loss_stream = popxl.d2h_stream((), popxl.float32, "loss")

        images, labels = ops.host_load(image_stream), ops.host_load(label_stream)
        loss, grads = popxl.value_and_grad(loss_of)(weights, images, labels)
        # Each replica has gradients of its own, which the optimizer averages.
        popxl.optim.SGD(weights, LEARNING_RATE).step(grads)
        ops.host_store(loss_stream, loss)
    return weights, image_stream, label_stream, loss_stream


def predict(images, trained):
    """Classify `images` with a second, unreplicated program."""
    ir = popxl.Ir()
    with ir.main_graph:
        weights = {name: popxl.variable(array) for name, array in trained.items()}
        classes = ops.argmax(model(weights, popxl.variable(images)), dim=1)
        stream = popxl.d2h_stream(classes.shape, classes.dtype)
        ops.host_store(stream, classes)
    with popxl.Session(ir, "auto") as session:
        return session.run()[stream]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=8, help="unless poprun sets them")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--save", metavar="PATH", help="write the weights to this .npz file")
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.2, random_state=0
    )
    rng = np.random.default_rng(0)
    ir = popxl.Ir("popdist" if popdist.isPopdistEnvSet() else args.replicas)
    if BATCH % ir.replication_factor:
        parser.error(f"the number of replicas must divide the batch of {BATCH}")
    weights, image_stream, label_stream, loss_stream = build_training_step(ir, rng)

    # Host arrays have a leading axis for this process's replicas, unless there is just one.
    instance, local = popdist.getInstanceIndex(), ir.instance_replication_factor
    layout = (popdist.getNumInstances(), *([local] if local > 1 else []), -1)
    with popxl.Session(ir, "auto") as session:
        for _ in (bar := trange(args.epochs, unit="epoch", disable=instance > 0)):
            order = rng.permutation(len(images))[: len(images) // BATCH * BATCH]
            for batch in order.reshape(-1, BATCH):
                own = batch.reshape(layout)[instance]
                outputs = session.run({image_stream: images[own], label_stream: labels[own]})
            bar.set_postfix(loss=f"{outputs[loss_stream].mean():.3f}")

    trained = {name: session.get_tensor_data(weight) for name, weight in weights.items()}
    if instance == 0:
        accuracy = np.mean(predict(test_images, trained) == test_labels)
        print(f"Held-out accuracy: {accuracy:.1%}")
        if args.save:
            np.savez(args.save, **trained)


if __name__ == "__main__":
    main()
