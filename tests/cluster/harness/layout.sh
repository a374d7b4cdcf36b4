# shellcheck shell=bash disable=SC2034
# Sourced. Where the namespace cluster keeps its files, and its addresses.

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

TOOLS=$CHECKOUT/.tools
CACHE=$TOOLS/cluster # outlives `cluster down`
IMAGES=$CACHE/images # one OCI layout for each image
LOGS=$CACHE/logs
STATE=$CACHE/state # goes with `cluster down`
PKI=$STATE/pki

# These exist only inside the cluster's own network namespaces, which have no route out.
API_ADDRESS=10.200.0.1
SERVICE_RANGE=10.96.0.0/16
node_address() { echo "10.200.0.1${1#node}"; }
pod_range() { echo "10.244.${1#node}.0/24"; }

export PATH=$CACHE/kubernetes/bin:$PATH:/usr/sbin:/sbin
export KUBECONFIG=$PKI/admin.conf KUBECACHEDIR=$STATE/kubectl
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm

# /proc must still be the machine's, where `self` gives the number that others know this process by.
record_pid() { # NAME
  local pid
  read -r pid _ </proc/self/stat
  echo "$pid" >"$STATE/$1.pid"
}

# Prints the first process of the control plane or of a node, unless its number has passed to another program.
pid_of() { # NAME
  local pid
  pid=$(cat "$STATE/$1.pid" 2>/dev/null) && grep -qsF "$HARNESS/" "/proc/$pid/cmdline" && echo "$pid"
}

on_node() { # NAME COMMAND...
  local pid
  require_node "$1"
  pid=$(pid_of "$1") || die "$1 is not running"
  nsenter --target "$pid" --mount --net --pid --uts --ipc -- "${@:2}"
}

in_cluster_network() { # COMMAND...
  local pid
  pid=$(pid_of control-plane) || die "the cluster is not running; start it with 'cluster up'"
  nsenter --target "$pid" --net -- "$@"
}
