"""Variables in safetensors files, each under its name and in its shape on the host."""

from popxl.runtime.state.checkpoint.loading import Loaded, Rename, SplitAxes, opened
from popxl.runtime.state.checkpoint.saving import Read, chosen, save, save_from_all_instances
