"""Loops that are compiled for the host."""
