"""The Kubernetes controller: a client of the registry, and the launcher of its pods."""
