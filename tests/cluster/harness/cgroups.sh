# shellcheck shell=bash
# Sourced. Each kubelet wants /kubepods to itself, so each node gets a subtree of every cgroup v1 hierarchy.

# Prints "CONTROLLERS PATH" for each hierarchy, such as "cpu,cpuacct /user.slice".
own_cgroups() { awk -F: '$2 != "" { print $2, $3 }' /proc/self/cgroup; }

# Moves this process one level down, so that any limits on the caller hold for the cluster too.
enter_child_cgroup() { # NAME
  local controllers path parent
  while read -r controllers path; do
    parent=/sys/fs/cgroup/${controllers#name=}${path%/}
    echo "$parent/$1" >>"$STATE/cgroups"
    mkdir -p "$parent/$1"
    if [[ $controllers == *cpuset* ]]; then # a new cpuset is empty, and admits no process
      cat "$parent/cpuset.cpus" >"$parent/$1/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$1/cpuset.mems"
    fi
    echo 0 >"$parent/$1/cgroup.procs"
  done <<<"$(own_cgroups)"
}

# Inside a cgroup namespace, a fresh mount shows only that namespace's subtree.
mount_cgroups() { # FOLDER
  local controllers folder
  mount -t tmpfs tmpfs "$1"
  while read -r controllers _; do
    folder=$1/${controllers#name=}
    mkdir "$folder"
    mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup "$folder"
  done <<<"$(own_cgroups)"
}

remove_cgroups() {
  local cgroup
  [[ -f $STATE/cgroups ]] || return 0
  while read -r cgroup; do
    [[ ! -d $cgroup ]] || find "$cgroup" -depth -type d -exec rmdir {} + || return
  done <"$STATE/cgroups"
}
