"""The models of `models.py` in ONNX Runtime and OpenVINO, exported from PyTorch."""

import io
import os
import sys

from benchmarks.measure import time_steps
from benchmarks.models import torch_model

THREADS = len(os.sched_getaffinity(0))


def _exported(model, batch):
    import torch

    loss, x, _ = torch_model(model, batch=batch)
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = loss
    torch.onnx.export(module.eval(), (x,), file, input_names=["x"], dynamo=False)
    return file.getvalue(), x.numpy()


def in_onnxruntime(model, batch):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    (data, x), options = _exported(model, batch), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(data, options)
    return time_steps(lambda: session.run(None, {"x": x})[0]) | {"tolerance": 0.02}


def in_openvino(model, batch, dtype="float32"):
    sys.modules["openvino_telemetry"] = None  # It then uses a stand-in that sends nothing.
    import openvino

    (data, x), core = _exported(model, batch), openvino.Core()
    options = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[dtype],
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = core.compile_model(core.read_model(data), "CPU", options).create_infer_request()
    tolerance = 0.02 if dtype == "float32" else 0.1
    return time_steps(lambda: request.infer([x])[0]) | {"tolerance": tolerance}
