# With `mesh up` running:
#   mesh apply -f examples/python_model/manifests.yaml
#   mesh infer tone -f examples/python_model/request.json
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: tone
  annotations:
    serving.kserve.io/deploymentMode: ModelMesh
spec:
  predictor:
    model:
      modelFormat:
        name: python
      storageUri: file://./model
