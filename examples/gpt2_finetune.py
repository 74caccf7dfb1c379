"""Fine-tune GPT-2 on a text file with Adam, data-parallel and tensor-parallel at once."""

import argparse
from pathlib import Path

import numpy as np
from gpt2_model import DEFAULT_MODEL, GPT2, Pretrained, split_axis
from tqdm import tqdm

import popxl
from popxl import ops
from popxl_models import InputError
from popxl_models.scripts import positive, read_tokens, run_script


def mean_gradients(model, text_stream, loss_stream):
    """Return the gradient of each weight, averaged over this replica's micro-batches in a run."""

    def loss_of(w, text):
        hidden = model.hidden(text[:, :-1], w=w)
        logits = model.logits(hidden.reshape((-1, hidden.shape[-1])), w)
        return ops.cross_entropy(logits, text[:, 1:].flatten())

    def micro_batch(totals, _):
        loss, grads = popxl.value_and_grad(loss_of)(model.weights, ops.host_load(text_stream))
        ops.host_store(loss_stream, loss)
        return {name: totals[name] + grad for name, grad in grads.items()}, None

    count = popxl.gir().num_host_transfers
    zeros = {name: ops.init(**weight.spec) for name, weight in model.weights.items()}
    totals, _ = ops.scan(micro_batch, zeros, length=count)
    # Of a weight that is not split, each part has one term of the gradient, from its own heads and
    # units. The optimizer takes their mean, which this turns into their sum.
    terms = {name: model.parts if split_axis(name) is None else 1 for name in totals}
    return {name: total * (terms[name] / count) for name, total in totals.items()}


def draw_batch(tokens, step, args):
    """Return windows of `tokens` that depend on `step` alone, so that a run can be resumed."""
    shape = (args.accumulation, args.data_parallel, args.micro_batch, 1)
    starts = np.random.default_rng([args.seed, step]).integers(0, len(tokens) - args.length, shape)
    return tokens[starts + np.arange(args.length + 1)]


def train(pretrained, tokens, args):
    """Train up to `args.steps`, and return the new model."""
    ir = popxl.Ir(args.data_parallel * args.tensor_parallel)
    ir.num_host_transfers = args.accumulation
    with ir.main_graph:
        text_stream = popxl.h2d_stream((args.micro_batch, args.length + 1), popxl.int32, "text")
        loss_stream = popxl.d2h_stream((), popxl.float32, "loss")
        model = GPT2(pretrained, parts=args.tensor_parallel)
        optimizer = popxl.optim.AdamW(
            model.weights, args.learning_rate, weight_decay=0, shard_state=True, remote_state=True
        )
        optimizer.step(mean_gradients(model, text_stream, loss_stream))

    # Host arrays have an axis for the transfers and one for the replicas, unless it would be 1.
    leading = [size for size in (ir.num_host_transfers, ir.replication_factor) if size > 1]
    with popxl.Session(ir, "auto") as session:
        if args.resume:
            try:
                # Earlier checkpoints have another name for the count of steps.
                session.load_variables(args.checkpoint, rename={"step": optimizer.steps.name})
            except ValueError as error:
                raise InputError(
                    f"{error}\nResuming needs the same --model and --tensor-parallel."
                ) from None
        done = int(session.get_tensor_data(optimizer.steps))
        for step in tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps):
            batch = draw_batch(tokens, step, args).repeat(args.tensor_parallel, axis=1)
            losses = session.run({text_stream: batch.reshape(*leading, *text_stream.shape)})
            tqdm.write(f"step {step}: loss {losses[loss_stream].mean():.6f}")
            if step % args.save_every == 0 or step == args.steps:
                session.save_variables(args.checkpoint)
    return model.trained(session)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="the file to learn from")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    add("--output", type=Path, default="gpt2-finetuned", help="for the checkpoint and the model")
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--steps", type=positive, default=100, help="the step to stop after")
    add("--save-every", type=positive, default=20, help="steps between checkpoints")
    add("--data-parallel", type=positive, default=2, help="copies of the model")
    add("--tensor-parallel", type=positive, default=2, help="replicas in each copy")
    add("--accumulation", type=positive, default=2, help="micro-batches in a step, for each copy")
    add("--micro-batch", type=positive, default=1, help="sequences in a micro-batch")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--learning-rate", type=float, default=5e-5, help="for Adam")
    add("--seed", type=int, default=0, help="for the order of the data")
    args = parser.parse_args(argv)
    args.checkpoint = args.output / "checkpoint.safetensors"
    if args.seed < 0 or not 0 <= args.learning_rate < np.inf:
        parser.error("--seed and --learning-rate must be finite and not negative")
    return args


def main(argv=None):
    args = parse_arguments(argv)
    if args.resume and not args.checkpoint.exists():
        raise InputError(f"There is no '{args.checkpoint}' to resume from.")
    if not args.resume and any(args.output.glob("*.safetensors")):
        raise InputError(f"'{args.output}' holds weights. Pass --resume, or another --output.")
    pretrained = Pretrained.load(args.model)
    if args.length > (limit := pretrained.config["n_positions"]):
        raise InputError(f"--length is {args.length}, but the model has {limit} positions.")
    tokens = read_tokens(args.text, pretrained.tokenizer)
    if len(tokens) <= args.length:
        raise InputError(
            f"'{args.text}' has {len(tokens)} tokens, but needs more than --length, {args.length}."
        )
    args.output.mkdir(parents=True, exist_ok=True)
    train(pretrained, tokens, args).save(args.output)
    print(f"The model is in '{args.output}'.")


if __name__ == "__main__":
    run_script(main)
