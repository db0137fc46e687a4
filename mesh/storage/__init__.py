"""Fetches models from storage into the folder that a model server reads."""
