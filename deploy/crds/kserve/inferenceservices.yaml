apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.serving.kserve.io
spec:
  group: serving.kserve.io
  scope: Namespaced
  names:
    kind: InferenceService
    plural: inferenceservices
    shortNames: [isvc]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: URL, type: string, jsonPath: ".status.url"}
        - {name: Ready, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].status"}
        - {name: Reason, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].reason"}
        - {name: Prev, type: integer, jsonPath: ".status.components.predictor.traffic[?(@.tag=='prev')].percent"}
        - {name: Latest, type: integer, jsonPath: ".status.components.predictor.traffic[?(@.latestRevision==true)].percent"}
        - {name: Copies, type: integer, jsonPath: ".status.modelStatus.copies.totalCopies"}
        - {name: LatestReadyRevision, type: string, jsonPath: ".status.components.predictor.latestReadyRevision", priority: 1}
        - {name: Message, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].message", priority: 1}
        - {name: Age, type: date, jsonPath: ".metadata.creationTimestamp"}
      schema:
        openAPIV3Schema:
          description: A model that is served under this object's name.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                predictor:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    canaryTrafficPercent:
                      description: The share of requests that the newest revision gets once it is loaded.
                      type: integer
                    minReplicas:
                      description: Above 1, this many copies are kept loaded.
                      type: integer
                    maxReplicas:
                      description: The most copies that load may bring about.
                      type: integer
                    model:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        storageUri:
                          description: Where the model's files are.
                          type: string
                        runtime:
                          description: A runtime to use, in place of one chosen by format.
                          type: string
                        modelFormat:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            name: {type: string}
                            version: {type: string}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
