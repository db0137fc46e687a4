"""Takes inference calls, finds each a copy of its model, and retries where that is safe."""
