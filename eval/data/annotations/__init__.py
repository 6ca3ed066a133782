"""Readers for the export formats of annotation and training tools. `formats.py` is their registry."""
