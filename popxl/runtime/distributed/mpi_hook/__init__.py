"""The folder that `poprun` puts first on `PYTHONPATH`, to catch `import mpi4py`."""
