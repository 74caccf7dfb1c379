"""Language models of the Llama, Mistral and Qwen families, written in popxl's public API.

`load` gives a model that generates text. `Decoder` is the same model as a part of your own Ir.
"""

from popxl_models._attention import Span, View
from popxl_models._config import Config
from popxl_models._decoder import Decoder
from popxl_models._files import ModelFiles, StoredTensor
from popxl_models._model import Model, load
from popxl_models._runner import Network
from popxl_models._settings import InputError
from popxl_models._tokenizer import Tokenizer

__all__ = [
    "Config",
    "Decoder",
    "InputError",
    "Model",
    "ModelFiles",
    "Network",
    "Span",
    "StoredTensor",
    "Tokenizer",
    "View",
    "load",
]
