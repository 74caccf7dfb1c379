"""From the IR to one pure JAX function. Internal: nothing here is supported API."""
