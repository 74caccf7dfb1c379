"""Train a classifier on scikit-learn's handwritten digits with `popxl_addons`."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Linear
from popxl_addons.optimizers import AdamOptimizerStep

BATCH, EPOCHS, LEARNING_RATE = 64, 30, 0.01


class Classifier(addons.Module):
    """Two fully connected layers."""

    def __init__(self):
        super().__init__()
        # Modules that are attributes are children: their variables get keys like `hidden.weight`.
        self.hidden = Linear(128)
        self.output = Linear(10)

    def build(self, images):
        return self.output(ops.relu(self.hidden(images)))


def training_session():
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        inputs = addons.InputStreams(
            images=((BATCH, 64), popxl.float32), labels=((BATCH,), popxl.int32)
        )
        # A module gives a graph, and the factories that make variables to fit it.
        factories, forward = Classifier().create_graph(inputs.images.spec)
        weights = factories.init()
        backward = addons.autodiff(forward, grads_required=forward.args.values_flat())

        site = forward.bind(weights).call_with_info(ops.host_load(inputs.images))
        loss, d_logits = addons.cross_entropy_with_grad(
            site.outputs[0], ops.host_load(inputs.labels)
        )
        grads = backward.call(d_logits, args=backward.grad_graph_info.inputs_dict(site))

        # The optimizer is a module too. Its variables are Adam's moments.
        for key, grad in zip(forward.args.keys_flat(), grads, strict=True):
            moments, step = AdamOptimizerStep().create_graph(weights[key], grad, lr=LEARNING_RATE)
            step.bind(moments.init(f"adam.{key}")).call(weights[key], grad)
        outputs = [addons.host_store(loss)]
    return addons.TaskSession(inputs, outputs, weights, ir=ir, device_desc="auto")


def predict(images, trained):
    """Classify `images` with a second program, whose weights are copied from `trained` by key."""
    ir = popxl.Ir()
    with ir.main_graph:
        data, stream, x = addons.host_load(images, popxl.float32, "images")
        factories, forward = Classifier().create_graph(x)
        weights = factories.init(empty=True)
        (logits,) = forward.bind(weights).call(x)
        classes = addons.host_store(ops.argmax(logits, dim=1))
    with addons.TaskSession([stream], [classes], weights, ir=ir, device_desc="auto") as session:
        session.load_from_session(trained)
        return session.run({stream: data})[classes]


def main():
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.2, random_state=0
    )
    np.random.seed(0)  # The layers draw their first weights from this generator.
    with training_session() as session:
        for epoch in range(1, EPOCHS + 1):
            order = np.random.permutation(len(images))[: len(images) // BATCH * BATCH]
            for batch in order.reshape(-1, BATCH):
                data = {session.inputs.images: images[batch], session.inputs.labels: labels[batch]}
                loss = session.run(data)[session.outputs[0]]
            if epoch % 10 == 0:
                print(f"Epoch {epoch}: loss {loss:.3f}")
    print(f"Held-out accuracy: {np.mean(predict(test_images, session) == test_labels):.1%}")


if __name__ == "__main__":
    main()
