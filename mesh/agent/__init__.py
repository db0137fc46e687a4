"""One per pod: fetches models, drives the model server, and stands between it and the gateways."""

from mesh.agent.agent import Agent, AgentSettings
from mesh.agent.records import declared_runtime

__all__ = ["Agent", "AgentSettings", "declared_runtime"]
