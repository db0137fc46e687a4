"""Runs the real cores through seeded schedules of changes and faults, on a fake clock.

`agent`, `server` and `gateway` stand in for the drivers of the same names, and must do with the
cores what those do. `scenario` is what happens in a run, and `checks` is what must stay true.
"""
