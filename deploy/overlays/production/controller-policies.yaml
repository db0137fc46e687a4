apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mesh-controller
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: mesh
      app.kubernetes.io/component: controller
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mesh-controller
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mesh
      app.kubernetes.io/component: controller
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: prometheus
