# Everything, on an empty cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: modelmesh-serving
resources:
  - namespace.yaml
  - ../../crds
  - ../../base
components:
  - ../../components/cluster-wide
  - ../../components/etcd
configMapGenerator:
  - name: mesh-config-defaults
    behavior: replace
    files: [config.yaml]
