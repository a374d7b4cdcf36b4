apiVersion: v2
name: stoker
description: Training data in object storage as a folder, served from a cache on the GPU nodes
type: application
version: 0.1.0
appVersion: 0.1.0
# For native sidecars and for a webhook's matchConditions.
kubeVersion: ">=1.29.0-0"
