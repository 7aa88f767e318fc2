# A Task is a pod, or a gang of pods, that should run to completion. It belongs to a Run, whose end stops it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tasks.holdoff.example.com
spec:
  group: holdoff.example.com
  scope: Namespaced
  names: { kind: Task, plural: tasks, singular: task }
  versions:
    - name: v1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Phase, type: string, jsonPath: .status.holdoff.phase }
        - { name: Attempts, type: integer, jsonPath: .status.holdoff.attempts }
        # A column of type date shows an age, which a time in the future does not have.
        - { name: Next retry, type: string, jsonPath: .status.holdoff.nextRetry }
        - { name: Gave up, type: string, jsonPath: .status.holdoff.gaveUp }
        - { name: Last failure, type: string, jsonPath: .status.holdoff.lastFailure }
        - { name: Stuck, type: string, jsonPath: .status.holdoff.reason }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
        - { name: Message, type: string, jsonPath: .status.holdoff.message, priority: 1 }
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [run]
              oneOf: [required: [template], required: [templates]]
              properties:
                run:
                  type: string
                  minLength: 1
                  description: The name of a Run in this namespace. The Task waits ten minutes for it to appear.
                retries:
                  type: integer
                  minimum: 0
                  maximum: 1000
                  description: How many of its own failures are retried. The default is the policy's.
                template:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  description: The pod's metadata and spec.
                templates:
                  type: array
                  minItems: 1
                  items: { type: object, x-kubernetes-preserve-unknown-fields: true }
                  description: In place of template, the pods of a gang, which restart together.
            status:
              type: object
              properties:
                # Copy this part into a resource of your own. `record` is needed, and `reviveSeen` for reviving by
                # annotation. The rest is for people.
                holdoff:
                  type: object
                  properties:
                    record: { type: string }
                    reviveSeen: { type: string }
                    phase: { type: string }
                    reason: { type: string }
                    place: { type: string }
                    attempts: { type: integer }
                    nextRetry: { type: string, format: date-time }
                    gaveUp: { type: string }
                    lastFailure: { type: string }
                    message: { type: string }
                # And this part, for ResourceStore(conditions=True).
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: { type: string }
                      status: { type: string }
                      reason: { type: string }
                      message: { type: string }
                      lastTransitionTime: { type: string, format: date-time }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: runs.holdoff.example.com
spec:
  group: holdoff.example.com
  scope: Namespaced
  names: { kind: Run, plural: runs, singular: run }
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - { name: Ended, type: boolean, jsonPath: .spec.ended }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                ended:
                  type: boolean
                  default: false
                  description: Set it to true, or delete the Run, to stop its tasks.
                  x-kubernetes-validations:
                    - { rule: "self || !oldSelf", message: a run that has ended stays ended }
