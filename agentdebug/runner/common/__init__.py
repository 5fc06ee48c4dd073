"""Holds what the runtimes share. It imports no agent framework."""
