"""The middle IR: pure functions in SSA form, and the tools that rewrite them. Internal."""
