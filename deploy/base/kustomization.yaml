# The controller, serving its own namespace with no cluster-wide rights. It creates all the rest.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - controller.yaml
  - rbac.yaml
configurations:
  - image-fields.yaml
configMapGenerator:
  - name: mesh-config-defaults
    literals: [config.yaml=]
    options:
      disableNameSuffixHash: true
