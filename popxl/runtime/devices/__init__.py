"""Choosing, holding and feeding the devices of one process."""
