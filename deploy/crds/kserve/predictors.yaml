apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: predictors.serving.kserve.io
spec:
  group: serving.kserve.io
  scope: Namespaced
  names:
    kind: Predictor
    plural: predictors
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Type, type: string, jsonPath: ".spec.modelType.name"}
        - {name: Available, type: boolean, jsonPath: ".status.available"}
        - {name: ActiveModel, type: string, jsonPath: ".status.activeModelState"}
        - {name: TargetModel, type: string, jsonPath: ".status.targetModelState"}
        - {name: Transition, type: string, jsonPath: ".status.transitionStatus"}
        - {name: Message, type: string, jsonPath: ".status.conditions[?(@.type=='Ready')].message", priority: 1}
        - {name: Age, type: date, jsonPath: ".metadata.creationTimestamp"}
      schema:
        openAPIV3Schema:
          description: ModelMesh's older way to declare a model.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                modelType:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    name: {type: string}
                    version: {type: string}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
