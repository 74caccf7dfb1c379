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


def model(images, w1, b1, w2, b2):
    return ops.relu(images @ w1 + b1) @ w2 + b2


def build_training_step(ir, rng):
    """Add one step of SGD to `ir`. Shapes are those of one replica."""
    rows = BATCH // ir.replication_factor
    with ir.main_graph, popxl.in_sequence():
        weights = [
            popxl.variable(rng.normal(0, 0.1, shape), name=name) for name, shape in SHAPES.items()
        ]
        image_stream = popxl.h2d_stream((rows, 64), popxl.float32, "images")
        label_stream = popxl.h2d_stream((rows,), popxl.int32, "labels")
        loss_stream = popxl.d2h_stream((), popxl.float32, "loss")

        # The model becomes a graph, and autodiff makes a second graph for its gradient.
        forward = ir.create_graph(model, image_stream.spec, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])

        site = ops.call_with_info(forward, ops.host_load(image_stream), *weights)
        probs = ops.softmax(site.outputs[0], axis=-1)
        loss, d_logits = ops.nll_loss_with_softmax_grad(probs, ops.host_load(label_stream))
        grads = ops.call(backward.graph, d_logits, inputs_dict=backward.inputs_dict(site))

        # Replicas share nothing unless told to: average the gradients, then update in place.
        for weight, grad in zip(weights, grads, strict=True):
            weight += ops.collectives.replicated_all_reduce(grad, "mean") * -LEARNING_RATE
        ops.host_store(loss_stream, loss)
    return weights, image_stream, label_stream, loss_stream


def predict(images, trained):
    """Classify `images` with a second, unreplicated program."""
    ir = popxl.Ir()
    with ir.main_graph:
        classes = ops.argmax(model(*map(popxl.variable, [images, *trained])), dim=1)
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

    trained = {weight.name: session.get_tensor_data(weight) for weight in weights}
    if instance == 0:
        accuracy = np.mean(predict(test_images, trained.values()) == test_labels)
        print(f"Held-out accuracy: {accuracy:.1%}")
        if args.save:
            np.savez(args.save, **trained)


if __name__ == "__main__":
    main()
