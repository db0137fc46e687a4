"""`make bench`. Every figure is taken beside its baseline, in one run, with answers checked."""
