"""What the adapters share. An `Adapter` opens a `Catalogue`, which lists threads and reads their rows.

A source that can be queried implements `Catalogue` itself. For the others there are three bases, each built on the
one before:

- `whole_threads.Threadwise` is for LangGraph's rows, loaded a whole thread at a time.
- `json_states.Transcripts` is for a list of states in plain JSON.
- `event_logs.Chronicles` is for a log of events, from which the states have to be worked out.
"""
