"""`mesh up`: the launcher that runs pods on this machine, and the runtime that it ships with."""
