"""Finds the agent's project, starts runners, and exchanges messages with them."""
