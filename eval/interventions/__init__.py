"""Interventions on a model, represented as data, and their controls."""
