store:
  url: etcds://etcd.etcd.svc:2379/mesh
# The controller creates the HPA, the budgets and the policies in every namespace that it serves.
servers:
  replicas: 2
  maxReplicas: 8
disruptionBudgets: true
networkPolicies: true
