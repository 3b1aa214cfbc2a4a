"""Conditional distributions, and the Bayesian network that they make up."""
