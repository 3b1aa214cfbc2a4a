"""Soft evidence learned from context columns, such as free text or embeddings.

A term is the logits that one column adds for one variable. `fitting` describes the
model and drives the fit: `features` splits a column's features into blocks, `folds`
assigns cross-validation folds, `terms` selects blocks and penalties, `regression` is
the solver, and `covariance` combines the terms of several columns.
"""
