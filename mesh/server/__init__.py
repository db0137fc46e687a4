"""Puts the API, the scheduler and the gateway together in one process."""
