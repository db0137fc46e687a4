# Beside KServe or ModelMesh, whose CRDs it uses and whose names it avoids.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mesh-system
resources:
  - namespace.yaml
  - ../../crds/mesh
  - ../../base
components:
  - ../../components/cluster-wide
  - ../../components/etcd
configMapGenerator:
  - name: mesh-config-defaults
    behavior: replace
    files: [config.yaml]
