"""All that reads or writes jaxprs: the way from JAX functions into the SSA, and back. Internal."""
