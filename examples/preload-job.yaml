# Loads the training images of the Dataset `imagenet` into the cache. Follow it with `kubectl get preloadjobs --watch`.
apiVersion: stoker.dev/v1alpha1
kind: PreloadJob
metadata:
  name: warm-imagenet
spec:
  dataset: imagenet
  include: ["train/**"]
  exclude: ["**/*.tmp"]
  bandwidth: 500Mi  # per second, over all workers
  ttlSecondsAfterFinished: 86400
