"""Fine-tune a language model on a text file with LoRA, on any number of replicas."""

import argparse
import math
from pathlib import Path

import numpy as np
from tqdm import tqdm

import popxl
from popxl import ops
from popxl_models import Config, Decoder, InputError, ModelFiles, Tokenizer
from popxl_models.scripts import positive, read_tokens, run_script

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


class Trainer:
    """A model with adapters, and two programs over them: a step of training, and "evaluate"."""

    def __init__(self, files, args):
        def schedule(step):
            cosine = (1 + ops.cos(step * (math.pi / args.steps))) / 2
            return args.learning_rate * ops.minimum((step + 1) / args.warmup, cosine)

        def loss_of(adapters, text):
            logits = self.model.logits(self.model.hidden(text[:, :-1], adapters=adapters))
            return ops.cross_entropy(logits, text[:, 1:])

        ir = popxl.Ir(args.replicas)
        with ir.main_graph:
            text = popxl.h2d_stream((args.batch, args.length + 1), popxl.int32, "text")
            losses = popxl.d2h_stream((), popxl.float32, "loss")
            self.model = Decoder(files, args.dtype, args.quantize, progress=True)
            self.adapters = self.model.new_adapters(args.rank, args.targets, args.seed)
            self.optimizer = popxl.optim.AdamW(self.adapters, schedule, clip_norm=args.clip)
            loss, grads = popxl.value_and_grad(loss_of)(self.adapters, ops.host_load(text))
            self.optimizer.step(grads)
            ops.host_store(losses, loss)
        with ir.entry_point("evaluate", lazy=True):
            ops.host_store(losses, loss_of(self.adapters, ops.host_load(text)))
        self.session = popxl.Session(ir, "auto")
        self.model.load(self.session)

    def run(self, batch, entry_point=None):
        """Return the mean loss of `batch`, which has the axes (replicas, sequences, tokens)."""
        text = batch if len(batch) > 1 else batch[0]
        return self.session.run({"text": text}, entry_point=entry_point)["loss"].mean()


def train(trainer, training, validation, args):
    """Go on from the checkpoint, if there is one, up to `args.steps`. Then export the model."""
    session, optimizer = trainer.session, trainer.optimizer
    adapters = [t for layer in trainer.adapters for pair in layer.values() for t in pair]
    saved = [t.name for t in (*adapters, *optimizer.state.values())]
    if args.resume:
        resume(session, saved, args.checkpoint)
    with session:
        done = int(session.get_tensor_data(optimizer.steps))
        for step in (bar := tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps)):
            loss = trainer.run(draw_batch(training, step, args))
            if not np.isfinite(loss):
                raise InputError(f"The loss is {loss} at step {step}. Lower --learning-rate.")
            bar.set_postfix(loss=f"{loss:.4f}")
            if step % args.save_every == 0 or step == args.steps:
                session.save_variables(args.checkpoint, saved)
                held_out = np.mean([trainer.run(batch, "evaluate") for batch in validation])
                bar.write(f"step {step}: loss {loss:.6f}, validation loss {held_out:.6f}")
        trainer.model.export(args.output, session, trainer.adapters)


def resume(session, names, checkpoint):
    advice = "Resuming needs the same --model, --rank and --targets."
    try:
        missing, unused = session.load_variables(checkpoint, strict=False)
    except ValueError as error:
        raise InputError(f"{error}\n{advice}") from None
    if unused or set(missing) & set(names):
        raise InputError(f"'{checkpoint}' holds other adapters. {advice}")


def split_text(tokens, args):
    """Return the tokens to train on, and batches from the last tenth to evaluate on."""
    window, rows = args.length + 1, args.replicas * args.batch
    held_out = max(len(tokens) // 10, window)
    if len(tokens) < held_out + window:
        raise InputError(
            f"'{args.text}' has {len(tokens)} tokens, but needs {2 * window}: --length and one "
            "more, to train on and again to evaluate on."
        )
    batches = min(args.eval_batches, math.ceil(held_out / (rows * window)))
    starts = np.linspace(0, held_out - window, batches * rows, dtype=int)
    windows = tokens[-held_out:][starts[:, None] + np.arange(window)]
    return tokens[:-held_out], windows.reshape(batches, args.replicas, args.batch, window)


def draw_batch(tokens, step, args):
    """Return windows of `tokens` that depend on `step` alone, so that a run can be resumed."""
    shape = (args.replicas, args.batch, 1)
    starts = np.random.default_rng([args.seed, step]).integers(0, len(tokens) - args.length, shape)
    return tokens[starts + np.arange(args.length + 1)]


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="the file to learn from")
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    add("--output", type=Path, default="lora-finetuned", help="for the checkpoint and the model")
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--steps", type=positive, default=100, help="the step at which the schedule ends")
    add("--save-every", type=positive, default=20, help="steps between evaluations and checkpoints")
    add("--eval-batches", type=positive, default=4, help="the most batches in an evaluation")
    add("--replicas", type=positive, default=1, help="copies of the model")
    add("--batch", type=positive, default=4, help="sequences in a step, for each replica")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--rank", type=positive, default=8, help="of the adapters")
    add("--targets", nargs="+", default=["q_proj", "v_proj"], help="the projections to adapt")
    add("--learning-rate", type=float, default=1e-3, help="at its peak")
    add("--warmup", type=positive, default=10, help="steps over which the rate rises")
    add("--clip", type=float, default=1.0, help="the largest norm of the gradients")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the model")
    add("--quantize", choices=["int8", "int4"], help="hold the frozen weights in fewer bits")
    add("--seed", type=int, default=0, help="for the adapters and the order of the data")
    args = parser.parse_args(argv)
    args.checkpoint = args.output / "checkpoint.safetensors"
    if args.seed < 0 or not 0 <= args.learning_rate < np.inf or not args.clip > 0:
        parser.error("--seed and --learning-rate must be finite and not negative, --clip positive")
    return args


def main(argv=None):
    args = parse_arguments(argv)
    if args.resume and not args.checkpoint.exists():
        raise InputError(f"There is no '{args.checkpoint}' to resume from.")
    if not args.resume and any(args.output.glob("*.safetensors")):
        raise InputError(f"'{args.output}' holds weights. Pass --resume, or another --output.")
    files = ModelFiles(args.model)
    if args.length > (limit := Config.read(files).positions):
        raise InputError(f"--length is {args.length}, but the model has {limit} positions.")
    training, validation = split_text(read_tokens(args.text, Tokenizer(files)), args)
    args.output.mkdir(parents=True, exist_ok=True)
    train(Trainer(files, args), training, validation, args)
    print(f"The model is in '{args.output}'.")


if __name__ == "__main__":
    run_script(main)
