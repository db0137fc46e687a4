apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: experiments.serving.mesh.dev
spec:
  group: serving.mesh.dev
  scope: Namespaced
  names:
    kind: Experiment
    plural: experiments
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].status"}
        - {name: Reason, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].reason"}
        - {name: Default, type: string, jsonPath: ".spec.default"}
        - {name: Mirror, type: string, jsonPath: ".spec.mirror.name"}
        - {name: Message, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].message", priority: 1}
        - {name: Age, type: date, jsonPath: ".metadata.creationTimestamp"}
      schema:
        openAPIV3Schema:
          description: Splits the requests for one name among services.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                candidates:
                  description: The services that share the requests, in proportion to their weights.
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      weight: {type: integer}
                default:
                  description: A candidate whose own name is split too.
                  type: string
                mirror:
                  description: A service that gets a copy of some requests. Its answers are dropped.
                  type: object
                  properties:
                    name: {type: string}
                    percent: {type: integer}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
