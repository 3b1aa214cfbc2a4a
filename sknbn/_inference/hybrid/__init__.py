"""Inference in networks with regression nodes and continuous variables."""
