"""Locate where a model represents the count and where it loses it."""
