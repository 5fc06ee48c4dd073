"""Runs a user's graph on the user's own interpreter. Needs only the standard library and LangGraph."""
