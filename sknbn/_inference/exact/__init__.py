"""Exact inference: variable elimination, vectorized over rows.

`planner` chooses contraction trees (`tree`) for a query (`plan`), and `execution` runs
them in chunks of rows (`forward_backward`, `tape`).
"""
