"""Finding attention in a program, and handing it to a target's fused kernel."""
