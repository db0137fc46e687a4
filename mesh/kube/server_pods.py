"""The objects that run a namespace's servers and put them behind its Service."""

from collections.abc import Iterator

from mesh.kube import site as shared
from mesh.kube.config import AGENT_PORT
from mesh.kube.site import PEER_TOKEN, TOKENS, Site
from mesh.resources.specs import Manifest

# Clients keep calling a stopping server until they hear that it has left the Service.
_SHUTDOWN_DELAY_S = 5
# From a headless Service they hear it by DNS, whose answers many clusters cache for this long.
_DNS_CACHE_S = 30
_STOP_S = 40


def service(site: Site) -> Manifest:
    ports = _ports(site)
    if site.config.metrics.enabled:
        ports["prometheus"] = site.config.metrics.port
    spec = {
        "selector": site.selector("server"),
        "ports": [{"name": name, "port": port} for name, port in ports.items()],
    }
    headless = {"clusterIP": "None"} if site.config.headless_service else {}
    built = site.resource("Service", site.service, spec=spec | headless)
    built["metadata"]["labels"]["modelmesh-service"] = site.service
    return built


def server_objects(site: Site, current_replicas: int) -> Iterator[Manifest]:
    """All but the Service. `current_replicas` is 0 if there is no Deployment yet."""
    config, servers = site.config, site.config.servers
    autoscaled = servers.max_replicas > servers.replicas
    yield _deployment(site, max(servers.replicas, current_replicas if autoscaled else 0))
    if autoscaled:
        yield shared.autoscaler(site, site.service, servers.replicas, servers.max_replicas)
    if config.disruption_budgets:
        yield shared.disruption_budget(site, site.service, site.selector("server"))
    if config.network_policies:
        metrics = {"ports": [{"port": config.metrics.port}]}
        clients = {"ports": [{"port": port} for port in _ports(site).values()]}
        gateways = {
            "from": [{"podSelector": {"matchLabels": site.selector("server")}}],
            "ports": [{"port": AGENT_PORT}],
        }
        yield _network_policy(site, "server", clients, metrics)
        yield _network_policy(site, "runtime", gateways, metrics)


def _ports(site: Site) -> dict[str, int]:
    rest = site.config.rest_proxy
    grpc = {"grpc": site.config.inference_service_port}
    return grpc | ({"http": rest.port} if rest.enabled else {})


def _shutdown_delay_s(site: Site) -> int:
    return _SHUTDOWN_DELAY_S + (_DNS_CACHE_S if site.config.headless_service else 0)


def _deployment(site: Site, replicas: int) -> Manifest:
    selector = site.selector("server")
    container = shared.role_container(
        site, "server", ["server", *_flags(site)], _ports(site), site.config.servers.resources
    )
    pod = shared.pod_spec(site, selector) | {
        "containers": [container],
        "volumes": shared.role_volumes(site, TOKENS, PEER_TOKEN),
        "terminationGracePeriodSeconds": _shutdown_delay_s(site) + _STOP_S,
    }
    metadata = {"labels": selector, "annotations": shared.pod_annotations(site)}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": selector},
        "strategy": {"rollingUpdate": {"maxSurge": "50%", "maxUnavailable": 0}},
        "template": {"metadata": metadata, "spec": pod},
    }
    return site.resource("Deployment", site.service, spec=spec)


def _flags(site: Site) -> Iterator[str]:
    config, idle = site.config, site.config.scale_to_zero
    yield f"--grpc-port={config.inference_service_port}"
    yield f"--http-port={config.rest_proxy.port}"
    yield f"--tokens-file=/etc/mesh/credentials/{TOKENS}"
    yield f"--pods-per-runtime={config.pods_per_runtime}"
    yield f"--scale-to-zero-after={idle.grace_period_seconds if idle.enabled else -1}"
    yield f"--shutdown-delay={_shutdown_delay_s(site)}"
    if config.open_inference:
        yield "--open-inference"
    if config.enable_access_logging:
        yield "--access-log"
    if config.tls.secret_name:
        yield f"--peer-ca={site.tls_ca}"
        yield f"--peer-name={site.host}"
    if config.tls.client_auth:
        yield f"--tls-client-ca={site.tls_ca}"
        yield f"--tls-client-auth={config.tls.client_auth}"


def _network_policy(site: Site, component: str, *ingress: Manifest) -> Manifest:
    spec = {
        "podSelector": {"matchLabels": site.selector(component)},
        "policyTypes": ["Ingress"],
        "ingress": list(ingress),
    }
    return site.resource("NetworkPolicy", f"{site.service}-{component}s", spec=spec)
