"""Turns a trace into an artifact: graph passes, then the `eager` or `inductor` back end."""
