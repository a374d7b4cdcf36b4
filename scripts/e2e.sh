#!/usr/bin/env bash
# Usage: e2e.sh cluster|kind [PYTEST_ARGUMENT...]. Starts a cluster, runs tests/cluster on it, and always ends it.
set -euo pipefail
cd "$(dirname "$0")/.."
driver=tests/cluster/harness/$1
shift

kubectl() { "$driver" run kubectl --request-timeout 20s "$@"; }

print_diagnostics() {
  local namespace pod
  kubectl get nodes,pods --all-namespaces --output wide || return
  kubectl get events --all-namespaces --sort-by .lastTimestamp | tail -n 100
  kubectl get pods --all-namespaces --no-headers --field-selector metadata.namespace!=kube-system |
    while read -r namespace pod _; do
      echo "--- $namespace/$pod"
      kubectl logs --namespace "$namespace" "$pod" --all-containers --prefix --ignore-errors --tail 60
    done
}

finish() {
  local status=$?
  ((status == 0)) || print_diagnostics || true
  "$driver" down
  exit "$status"
}

status=0
"$driver" check || status=$?
if ((status == 77)); then
  printf '\n!!!\n!!! NOT TESTED: no Kubernetes test ran, for the reason above.\n!!!\n\n' >&2
  exit 0
fi
((status == 0)) || exit "$status"

trap finish EXIT
trap 'exit 130' INT TERM
"$driver" up
"$driver" image
"$driver" run .venv/bin/pytest tests/cluster "$@"
