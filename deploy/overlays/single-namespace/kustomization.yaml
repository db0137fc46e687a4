# Nothing cluster-wide: for a namespace that exists, on a cluster that has the CRDs.
# For another namespace, change its name here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: modelmesh-serving
resources:
  - ../../base
components:
  - ../../components/etcd
configMapGenerator:
  - name: mesh-config-defaults
    behavior: replace
    files: [config.yaml]
