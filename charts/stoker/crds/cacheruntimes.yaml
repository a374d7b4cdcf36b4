# Generated from the models in stoker/api by `python -m stoker.api.crds charts/stoker/crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cacheruntimes.stoker.dev
spec:
  group: stoker.dev
  scope: Cluster
  names:
    kind: CacheRuntime
    plural: cacheruntimes
    singular: cacheruntime
    shortNames:
    - scr
    categories:
    - stoker
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Workers
      type: integer
      jsonPath: .status.workers
    - name: Ready
      type: integer
      jsonPath: .status.readyWorkers
    - name: Capacity
      type: string
      jsonPath: .status.capacity
    - name: Used
      type: string
      jsonPath: .status.used
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
    schema:
      openAPIV3Schema:
        description: A cache on a set of nodes, with one worker on each.
        properties:
          spec:
            properties:
              tiers:
                description: 'Where each worker keeps its cache: exactly one tier.'
                items:
                  properties:
                    medium:
                      default: Disk
                      description: What holds the cache.
                      type: string
                      enum:
                      - Disk
                    path:
                      description: A folder on each node, made if missing. The cache goes in a subfolder named after
                        the runtime.
                      maxLength: 1024
                      type: string
                      x-kubernetes-validations:
                      - message: write an absolute path below / without '..', like /mnt/nvme/stoker
                        rule: self.trim().matches('^/+[^/]') && !(self.trim() + '/').contains('/../')
                    size:
                      description: The most that the cache may take on each node, such as 500Gi or 2TB.
                      maxLength: 32
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations:
                      - message: write a size like 500Gi or 2TB
                        rule: type(self) == int || self.matches(r'^\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kKmMgGtTpP])([iI])?)?([bB])?\s*$')
                  required:
                  - path
                  - size
                  type: object
                maxItems: 1
                minItems: 1
                type: array
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels of the nodes that run a worker; all nodes if empty. Pods can mount only
                  on these nodes.
                type: object
              tolerations:
                description: The taints that workers tolerate.
                items:
                  properties:
                    key:
                      type: string
                      description: The taint's key. With none, and the operator Exists, every taint is tolerated.
                    operator:
                      enum:
                      - Exists
                      - Equal
                      type: string
                      description: Whether any value matches, or only `value` (the default).
                    value:
                      type: string
                      description: The taint's value.
                    effect:
                      enum:
                      - ''
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: The taint's effect. With none, all match.
                    tolerationSeconds:
                      type: integer
                      description: How long a worker stays after a NoExecute taint appears. With none, it stays.
                      format: int64
                  type: object
                type: array
              resources:
                properties:
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    type: object
                    description: What the scheduler reserves for a worker, by resource name.
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    type: object
                    description: The most that a worker may use, by resource name.
                type: object
                description: The compute resources of each worker.
            required:
            - tiers
            type: object
            description: Which nodes cache, and where.
          status:
            properties:
              observedGeneration:
                type: integer
                description: The `metadata.generation` that this status describes.
                format: int64
              conditions:
                description: Ready, with the cause when it is false.
                items:
                  properties:
                    type:
                      description: 'The aspect described: Ready.'
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
              workers:
                type: integer
                description: The number of nodes that should run a worker.
                format: int64
              readyWorkers:
                type: integer
                description: The number of workers that answer.
                format: int64
              capacity:
                type: string
                description: The cache size of the workers that answer, summed.
              used:
                type: string
                description: How much of `capacity` is taken.
            type: object
            description: What the workers measure.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 40 && !self.metadata.name.contains('.')
          message: the name can have up to 40 characters, and no dots
