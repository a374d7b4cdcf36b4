# Generated from the models in stoker/api by `python -m stoker.api.crds charts/stoker/crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: datasets.stoker.dev
spec:
  group: stoker.dev
  scope: Namespaced
  names:
    kind: Dataset
    plural: datasets
    singular: dataset
    shortNames:
    - sds
    categories:
    - stoker
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Files
      type: integer
      jsonPath: .status.files
    - name: Size
      type: string
      jsonPath: .status.size
    - name: Cached
      type: string
      jsonPath: .status.cached
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
    schema:
      openAPIV3Schema:
        description: Data in object storage that the pods of this namespace can mount as a folder.
        properties:
          spec:
            properties:
              sources:
                description: 'Where the data is: exactly one source.'
                items:
                  properties:
                    uri:
                      description: 'A bucket or a prefix in one, such as s3://ml-data/imagenet. Schemes: s3, gs,
                        oss, az, webhdfs, http, https.'
                      maxLength: 2048
                      type: string
                      x-kubernetes-validations:
                      - message: write it like s3://bucket/prefix; the schemes are s3, gs, oss, az, webhdfs, http,
                          https
                        rule: self.trim().matches('^(s3|gs|oss|az|webhdfs|http|https)://[^/]')
                    endpoint:
                      maxLength: 2048
                      type: string
                      description: The store's URL where it is not the scheme's public service, such as http://minio.storage:9000.
                      x-kubernetes-validations:
                      - message: write it like https://host:port
                        rule: self.trim().matches('^https?://[^/]')
                    secretRef:
                      properties:
                        name:
                          description: The name of a Secret in the Dataset's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - name
                      type: object
                      description: Credentials under their usual names, such as AWS_ACCESS_KEY_ID. Without them,
                        requests are anonymous.
                  required:
                  - uri
                  type: object
                maxItems: 1
                minItems: 1
                type: array
              runtimes:
                default:
                - default
                description: 'The CacheRuntime whose workers cache the data: exactly one name.'
                items:
                  maxLength: 40
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 1
                minItems: 1
                type: array
              preload:
                default: OnFirstRead
                description: OnFirstRead fills a node's cache in the background once a job reads there, if the data
                  fits. Never caches only what is read.
                enum:
                - OnFirstRead
                - Never
                type: string
            required:
            - sources
            type: object
            description: Where the data is, and how to cache it.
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
              phase:
                enum:
                - Pending
                - Scanning
                - Ready
                - Failed
                type: string
                description: Pending until a worker has reached the source, Scanning while it is listed, then Ready;
                  or Failed. Pods can read from Scanning on.
              files:
                type: integer
                description: The number of files. It grows while Scanning.
                format: int64
              totalBytes:
                type: integer
                description: The size of all files, in bytes.
                format: int64
              size:
                type: string
                description: '`totalBytes` in short form.'
              cachedBytes:
                type: integer
                description: The bytes cached on the node that has most.
                format: int64
              cached:
                type: string
                description: '`cachedBytes` as a percentage of `totalBytes`, rounded down.'
            type: object
            description: What the workers measure.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')
          message: the name can have up to 63 characters, and no dots
