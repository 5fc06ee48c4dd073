"""Changes the keys of LangGraph's Redis savers."""
