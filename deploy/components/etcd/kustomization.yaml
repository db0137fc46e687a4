# One etcd member on a persistent volume. It admits only holders of the Secret mesh-store, which
# the controller generates while store.url is empty.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - etcd.yaml
