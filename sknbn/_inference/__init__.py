"""Exact and approximate inference, behind one interface."""
