apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servingruntimes.serving.kserve.io
spec:
  group: serving.kserve.io
  scope: Namespaced
  names:
    kind: ServingRuntime
    plural: servingruntimes
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Disabled, type: boolean, jsonPath: ".spec.disabled"}
        - {name: ModelType, type: string, jsonPath: ".spec.supportedModelFormats[*].name"}
        - {name: Containers, type: string, jsonPath: ".spec.containers[*].name"}
        - {name: Pods, type: integer, jsonPath: ".status.readyPods"}
        - {name: Wanted, type: integer, jsonPath: ".status.wantedPods"}
        - {name: Reason, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].reason"}
        - {name: Message, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].message", priority: 1}
        - {name: Age, type: date, jsonPath: ".metadata.creationTimestamp"}
      schema:
        openAPIV3Schema:
          description: A model server that services in this namespace can be loaded into.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                multiModel:
                  description: Must be true for the mesh to run this runtime.
                  type: boolean
                disabled:
                  description: Stops the runtime's pods and moves its models.
                  type: boolean
                replicas:
                  description: How many pods to run while the runtime has models.
                  type: integer
                supportedModelFormats:
                  description: The formats it loads. Those with autoSelect attract services that name no runtime.
                  type: array
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name: {type: string}
                      version: {type: string}
                      autoSelect: {type: boolean}
                      priority: {type: integer}
                containers:
                  description: The model server's containers. The mesh adds its agent beside them.
                  type: array
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
