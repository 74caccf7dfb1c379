"""Variables and remote buffers: on the devices, on the host and in checkpoints."""
