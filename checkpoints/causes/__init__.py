"""Works out why a thread did what it did, without a model.

`events.py` lists what happened in order. `origins.py` finds where each value came from. `suspects.py` ranks what may be
at fault, for which `effects.py` and `departures.py` compare a thread's effects with those of good threads.
"""
