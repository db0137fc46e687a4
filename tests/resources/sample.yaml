apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: mlserver-1.x
  annotations:
    maxLoadingConcurrency: "2"
spec:
  multiModel: true
  supportedModelFormats:
    - name: sklearn
      version: "1.10"
      autoSelect: true
  protocolVersions:
    - grpc-v2
  grpcEndpoint: port:8085
  grpcDataEndpoint: port:8001
  containers:
    - name: mlserver
      image: mlserver:1.7.1
      env:
        - name: MLSERVER_GRPC_PORT
          value: "8001"
        - name: MLSERVER_LOAD_MODELS_AT_STARTUP
          value: "false"
      resources:
        requests:
          memory: 1Gi
  builtInAdapter:
    serverType: mlserver
    runtimeManagementPort: 8001
    memBufferBytes: 134217728
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: iris
  labels:
    team: équipe
  annotations:
    serving.kserve.io/deploymentMode: ModelMesh
    serving.mesh.dev/pinned: "true"
spec:
  predictor:
    maxReplicas: 2
    model:
      modelFormat:
        name: sklearn
        version: "1.10"
      storageUri: s3://models/iris.joblib
---
apiVersion: serving.kserve.io/v1alpha1
kind: Predictor
metadata:
  name: digits
spec:
  modelType:
    name: sklearn
  storage:
    key: models
    path: digits.joblib
    parameters:
      bucket: "007"
---
apiVersion: serving.mesh.dev/v1alpha1
kind: Experiment
metadata:
  name: trial
spec:
  default: iris
  candidates:
    - name: iris
      weight: 90
    - name: digits
      weight: 10
