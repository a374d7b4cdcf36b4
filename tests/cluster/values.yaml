image:
  pullPolicy: Never
defaultRuntime:
  # As on a cluster with no GPU, so that all three nodes own data.
  gpuLabels: [example.com/no-such-gpu=true]
hostMountNamespaces: [test-host-*]
