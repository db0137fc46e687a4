"""The built-in model server. This file imports nothing, so that `formats` is cheap to ask."""
