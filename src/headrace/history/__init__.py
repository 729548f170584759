"""Runs and sweeps beside each other: this machine's record of them, slowdowns, and two folders compared."""
