# On an etcd of your own: set store.url, and create the Secret mesh-store with its TLS files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: modelmesh-serving
resources:
  - namespace.yaml
  - ../../crds
  - ../../base
  - controller-policies.yaml
components:
  - ../../components/cluster-wide
replicas:
  - {name: mesh-controller, count: 2}
configMapGenerator:
  - name: mesh-config-defaults
    behavior: replace
    files: [config.yaml]
