"""Runs CrewAI's flows and crews. It never restores a checkpoint: it kicks off today's code, and skips what is done."""
