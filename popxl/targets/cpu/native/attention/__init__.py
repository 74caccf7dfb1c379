"""Attention a tile of scores at a time, so that they stay in the cache and are never stored.

The forward pass keeps a running maximum and sum for each query, and rescales its result as the
maximum grows. The backward pass computes each tile again from those two. This is the algorithm of
FlashAttention (Dao et al., 2022), in float32, with a query's keys in the lanes of a vector.

Heads that share their keys and values are the *members* of a group. A group's *rows* are its first
query in each member, then its second, and so on.

| Module | Job |
|---|---|
| `rows` | Where the operands lie, and what the stages of a form do to one row's scores |
| `tiles` | The products |
| `forward`, `backward` | The kernels |
"""
