# shellcheck shell=bash
# Sourced. One throw-away authority, and a certificate and kubeconfig for each party.

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"; }

issue_certificate() { # NAME SUBJECT [OPENSSL_OPTION...]
  new_key "$1"
  openssl req -x509 -days 365 -key "$PKI/$1.key" -subj "$2" -out "$PKI/$1.crt" \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=CA:FALSE "${@:3}"
}

issue_kubeconfig() { # NAME SUBJECT
  issue_certificate "$1" "$2"
  cat >"$PKI/$1.conf" <<EOF
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: $1}}]
clusters: [{name: test, cluster: {server: "https://$API_ADDRESS:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
EOF
}

create_credentials() (
  umask 077
  mkdir "$PKI"
  new_key service-accounts
  new_key ca
  openssl req -x509 -days 365 -key "$PKI/ca.key" -subj /CN=test-ca -out "$PKI/ca.crt" \
    -addext keyUsage=keyCertSign,digitalSignature

  names=DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local
  issue_certificate apiserver /CN=apiserver -addext "subjectAltName=IP:$API_ADDRESS,IP:10.96.0.1,$names"
  issue_kubeconfig admin /O=system:masters/CN=admin
  for component in kube-controller-manager kube-scheduler kube-proxy; do
    issue_kubeconfig "$component" "/CN=system:$component"
  done
  for node in "${NODES[@]}"; do
    issue_kubeconfig "$node" "/O=system:nodes/CN=system:node:$node"
  done
)
