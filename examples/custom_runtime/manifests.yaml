# Start `mesh up` in the repository's root, where the command below finds its script. Then:
#   mesh apply -f examples/custom_runtime/manifests.yaml
#   mesh infer parabola -f examples/custom_runtime/request.json
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: polynomials
spec:
  multiModel: true
  supportedModelFormats:
    - name: polynomial
      autoSelect: true
  # With no grpcEndpoint, the mesh picks one and passes it as MESH_RUNTIME_ENDPOINT.
  containers:
    - name: server
      image: polynomials:1 # for Kubernetes; `mesh up` runs the command on this machine
      command: [python, examples/custom_runtime/runtime.py]
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: parabola
  annotations:
    serving.kserve.io/deploymentMode: ModelMesh
spec:
  predictor:
    model:
      modelFormat:
        name: polynomial
      storageUri: file://./parabola.json
