"""Parsing a count from the text of a reply."""
