"""The runtime for Temporal. It needs no server: the SDK replays a history, and `simulation.py` goes on from there."""
