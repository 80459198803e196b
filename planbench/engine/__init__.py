"""Runs cells on a transformers model, as one tree of tokens."""
