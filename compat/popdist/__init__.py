"""The launcher's settings, under the names that PopXL programs use."""
