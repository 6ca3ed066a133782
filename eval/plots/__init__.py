"""Matplotlib figures of stored runs."""
