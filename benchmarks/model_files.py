"""The language models of the benchmarks, as folders and as llama.cpp's files. Each is made once."""

import json
import shutil
from pathlib import Path

from benchmarks.measure import in_fresh_process

BUILD = Path(__file__).parents[1] / "build" / "benchmarks"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It has 1.0B random parameters and heads of 128, where the real one has heads of 64.
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02}
GGUF_TYPES = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def made(name, function, **arguments):
    """Return a path under `BUILD`. Another process makes it, so that its memory is not counted."""
    if not (path := BUILD / name).exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = path.with_stem(f"{path.stem}-draft")
        in_fresh_process(f"model_files.{function.__name__}", path=str(draft), **arguments)
        draft.rename(path)
    return path


def folder(model):
    return made(model, {"135M": write_real, "1B": write_large}[model])


def gguf_file(model, kind):
    whole = made(f"{model}-bfloat16.gguf", write_gguf, source=str(folder(model)))
    return made(f"{model}-{kind}.gguf", quantize_gguf, source=str(whole), kind=kind)


def real_text():
    """Return a file with four passages of Python's language reference, and their exact scores."""
    return made("text.npz", write_text, source=str(folder("135M")))


def write_real(path):
    from huggingface_hub import snapshot_download

    source = snapshot_download(REAL, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, path, dirs_exist_ok=True)
    return {}


def write_large(path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(folder("135M"), path, dirs_exist_ok=True)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(path, **LARGE, head_dim=128)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    return {}


def write_text(path, source):
    from pydoc_data.topics import topics

    import numpy as np
    from transformers import AutoModelForCausalLM, AutoTokenizer

    passages = [" ".join(topics[x].split()) for x in ("execmodel", "objects", "try", "function")]
    encode = AutoTokenizer.from_pretrained(source)
    tokens = encode(passages, max_length=256, truncation=True, return_tensors="pt").input_ids
    scores = AutoModelForCausalLM.from_pretrained(source, dtype="float32")(tokens).logits
    np.savez(path, tokens=tokens.numpy(), scores=scores.detach().numpy())
    return {}


def write_gguf(path, source):
    import gguf
    import numpy as np

    from popxl_models import Config, ModelFiles, Tokenizer

    files, writer = ModelFiles(source), gguf.GGUFWriter(path, "llama")
    c = Config.read(files)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    writer.add_rope_dimension_count(c.head_dim)
    writer.add_rope_freq_base(c.rotary.frequencies[1] ** (-c.head_dim / 2))

    spec = json.loads(files.read("tokenizer.json").read_text("utf-8"))
    pieces = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    special = {token["content"] for token in spec["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(pieces)
    writer.add_token_types([kinds.CONTROL if x in special else kinds.NORMAL for x in pieces])
    writer.add_token_merges([x if type(x) is str else " ".join(x) for x in spec["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(Tokenizer(files).chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for key, tensor in files.tensors.items():
        name, array = names.get_name(key, try_suffixes=[".weight"]), tensor[...]
        if "q_proj" in key or "k_proj" in key:  # llama.cpp turns neighbouring features together.
            halves = array.reshape(-1, 2, c.head_dim // 2, c.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(name, array.astype(np.float32))
        else:
            writer.add_tensor(name, array.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {}


def quantize_gguf(path, source, kind):
    import ctypes

    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{GGUF_TYPES[kind]}")
    failed = llama_cpp.llama_model_quantize(source.encode(), path.encode(), ctypes.byref(settings))
    assert not failed
    return {}
