"""A draft gathers what one person edits in the debugger, until they run it as a fork or propose it as a repair."""
