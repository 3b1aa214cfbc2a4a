"""Approximate inference: loopy belief propagation and sequential Monte Carlo."""
