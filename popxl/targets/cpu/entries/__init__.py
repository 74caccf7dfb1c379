"""Loads and stores of state that is given by address, which copy as little as they can.

| Module | Job |
|---|---|
| `in_place` | Puts each load beside its reader, and makes a store write only what was patched |
| `copies` | The kernels for what has to be copied: entries, and windows of them |
| `ordering` | Makes each store wait for the kernels that read what it overwrites |
| `indices` | Tells whether two transfers reach the same entry |
"""
