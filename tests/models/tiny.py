"""Tiny random models, and what `transformers` makes of them."""

import json
import shutil

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.content == "!" %}{{ raise_exception("No shouting.") }}{% endif %}
{{ message.role[0] }}:{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
END, POSITIONS = 256, 300
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 75}


def save_model(folder, family="llama", stored="bfloat16", **changes):
    """Write a random model in several shards, with a token for each byte and one for the end."""
    vocabulary = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.GPT2Tokenizer({c: i for i, c in enumerate(vocabulary)}, [])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 30, "vocab_size": END + 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 1}
    sizes |= {"max_position_embeddings": POSITIONS, "bos_token_id": END, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Zero biases and unit gains would hide mistakes.
        spread = 2 / weight.shape[1] ** 0.5 if weight.ndim == 2 else 0.1
        weight.data += torch.randn_like(weight) * spread
    model.to(getattr(torch, stored)).save_pretrained(folder, max_shard_size="10KB")
    assert not (folder / "model.safetensors").exists()
    return folder


def edited(folder, tmp_path, file="config.json", without=(), **changes):
    copy = shutil.copytree(folder, tmp_path / "copy")
    content = json.loads((copy / file).read_text()) | changes
    (copy / file).write_text(json.dumps({k: v for k, v in content.items() if k not in without}))
    return copy


def reference(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")


def expected_logits(model, tokens):
    return model(torch.tensor([[*tokens]])).logits[0].detach().numpy()


def expected_tokens(model, prompt, count, **options):
    text = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return text[0, len(prompt) :].tolist()


def random_text(length, seed=0):
    return torch.randint(END, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
