# The kinds that KServe and ModelMesh also define. Leave these out where either is installed.
# The schemas are open: the controller checks each object and says in its status what is wrong.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - clusterservingruntimes.yaml
  - inferenceservices.yaml
  - predictors.yaml
  - servingruntimes.yaml
