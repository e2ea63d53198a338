# See docs/kubernetes.md.

# The policy, as TOML: --set-file policy=policy.toml. This one gives namespaces equal shares.
policy: |
  [classes."{namespace}"]
  match = { namespaces = ["*"] }

# observe only measures. static sets plain weights. banking holds the shares across the cluster.
mode: observe
# Nodes that have another mode, as hostlists: {banking: "n[1-10],gpu3"}.
nodeModes: {}

# Build it from deploy/image/Containerfile.
image:
  repository: localhost/rackbank
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Helm makes the keys once, and finds them again by asking the cluster. `helm template` can't ask,
# so with Argo CD and the like, make the Secrets yourself and set this to false.
createKeys: true

# The node labels that make a location such as /eu/eu-1a, the widest first.
topologyLabels:
  - topology.kubernetes.io/region
  - topology.kubernetes.io/zone

# Seconds between reports.
period: 0.5
# UDP and TCP, between the nodes' own addresses.
port: 7440

# Metrics, health checks, the API and the page. All but the health checks need the token.
http:
  host: 0.0.0.0  # On IPv6, "[::]".
  port: 7480
# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}

# Where each node keeps its history and the original weights.
stateDirectory: /var/lib/rackbank-kubernetes

# Needed only on a node that has no systemd and mounts cgroup v2 with nsdelegate. The agent says so.
privileged: false

# Give no CPU limit: an agent that is throttled is taken for dead.
resources:
  requests:
    cpu: 100m
    memory: 96Mi
# A high priority could evict pods from a full node, to make room for the agent.
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}
# More flags for `rackbank agent`, such as --log-json.
extraArgs: []

# The Jobs that check and apply the values. The second runs beside an agent, with the operator key.
jobs:
  nodeSelector: {}
  tolerations:
    - key: node-role.kubernetes.io/control-plane
      operator: Exists
      effect: NoSchedule
  # Helm's own --timeout, of 5 minutes by default, ends the wait too.
  timeoutSeconds: 900
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
