# docs/deploy.md has the steps, and ../example.yaml the least that must be set.

image:
  # Required. No image is published: build deploy/Dockerfile and push it to your registry.
  repository: ""
  # The chart's appVersion if empty. To pin it, write TAG@sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required. The URL at which partners reach the hub.
publicUrl: ""
# A kubernetes.io/tls Secret. Without one, a proxy in front must end TLS.
tlsSecret: ""

database:
  # Required, and without the password: postgres://USER@HOST/NAME.
  url: ""
  passwordSecret: ""
  passwordKey: password
  # A Secret with ca.crt, if no public CA vouches for the server.
  caSecret: ""

# The hub's .lazaret/keys. Set one of the two.
keys:
  secret: ""
  # A ReadWriteMany claim, on which `lazaret key rotate` works in place.
  claim: ""

# S3-compatible storage. Without it, large artifacts stay in the database.
objects:
  url: ""
  endpoint: ""
  region: ""
  plainHttp: false
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  credentialsSecret: ""

# Each replica serves /metrics on port 9464, over plain HTTP. See docs/monitoring.md.
metrics:
  enabled: false
  # A Secret whose `token` a scrape must send. Without it, only networkPolicy.metrics guards the port.
  tokenSecret: ""
  # Puts prometheus.io/scrape and prometheus.io/port on the pods.
  annotations: false
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}
    interval: 30s

traces:
  # OTLP over HTTP. A private one also needs `allow_private` in hub.config, and networkPolicy.hubEgress.
  endpoint: ""
  sample: 1
  # A Secret whose `token` is sent as a bearer token.
  tokenSecret: ""

# Of hubs and workers.
logs:
  format: text
  level: info

# The Service NAME-console, on port 7422. It leads to the first replica alone, since a sign-in
# is known only to the replica that made it. For OIDC, add operators.oidc keys to hub.config.
console:
  enabled: false
  # Required. What operators type: https://HOST, or http://127.0.0.1:7422 with kubectl port-forward.
  publicUrl: ""
  # A kubernetes.io/tls Secret. Without one, a proxy in front must end TLS.
  tlsSecret: ""

hub:
  replicas: 3
  # The rest of lazaret.toml. Add to the chart's own tables with dotted keys: cluster.lease = "20s".
  config: ""
  # Text files by path, which appear under /etc/lazaret. Keep an agent's in a folder two deep:
  #   agents/words/words.sh: wc -w
  files: {}
  # Overrides image.tag. A hub with confidential agents needs the workers' kernel and firmware.
  imageTag: ""
  storage:
    size: 20Gi
    className: ""
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  service:
    type: ClusterIP
    port: 7420
    annotations: {}
  maxUnavailable: 1
  # How long a replica may take to load its agents, with their images and setups.
  startupSeconds: 1800
  serviceAccountAnnotations: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  env: []
  volumes: []
  volumeMounts: []

workers:
  # A Secret whose `token` is from `lazaret worker token`. A node needs it only to join.
  joinSecret: lazaret-join
  # On each node. It keeps the worker's key, and must not be mounted nodev or noexec.
  stateDirectory: /var/lib/lazaret
  kubeletDirectory: /var/lib/kubelet
  # What a pool has unless it says otherwise.
  defaults:
    enabled: true
    tiers: [process]
    sandboxes: 16
    drainSeconds: 300
    # Root, with the node's devices and a cgroup to divide. Virtual machines need it. Without it
    # the pod has a user namespace and no capability, and memory limits are sampled.
    privileged: false
    # Needs `privileged`, which then holds only within the runtime's VM.
    runtimeClassName: ""
    # PCI addresses, which must be the same on each of the pool's nodes.
    gpus: []
    # Folders of the node, shown at the same path.
    hostPaths: []
    # The [microvm], [gvisor] and [confidential] tables.
    config: ""
    # Overrides image.tag, as for the Dockerfile's `vm` target.
    imageTag: ""
    # They cover the worker and all of its sandboxes.
    resources:
      requests: {cpu: "2", memory: 9Gi}
      limits: {memory: 9Gi}
    maxUnavailable: 1
    podAnnotations: {}
    priorityClassName: ""
    nodeSelector: {}
    tolerations: []
  # Each is a DaemonSet on the nodes labelled lazaret/pool=NAME, where no hub runs.
  pools:
    process: {}
    kata:
      enabled: false
      privileged: true
      runtimeClassName: lazaret-kata
    kvm:
      enabled: false
      privileged: true
      tiers: [microvm]
      sandboxes: 6
      config: |
        [microvm]
        hypervisor = "qemu"
        kernel = "/usr/local/share/lazaret/kernel"
    snp:
      enabled: false
      privileged: true
      tiers: [confidential]
      sandboxes: 6
      config: |
        [microvm]
        kernel = "/usr/local/share/lazaret/kernel"
        [confidential]
        platform = "snp"
    tdx:
      enabled: false
      privileged: true
      tiers: [confidential]
      sandboxes: 6
      hostPaths: [/var/run/tdx-qgs]
      config: |
        [microvm]
        kernel = "/usr/local/share/lazaret/kernel"
        [confidential]
        platform = "tdx"
    gpu:
      enabled: false
      privileged: true
      tiers: [microvm]
      sandboxes: 6
      config: |
        [microvm]
        hypervisor = "qemu"
        kernel = "/usr/local/share/lazaret/kernel"

# For the `kata` pool. The nodes must have this handler, with privileged_without_host_devices set.
runtimeClass:
  create: false
  name: lazaret-kata
  handler: kata-qemu
  overhead: {cpu: 250m, memory: 320Mi}

# All else is denied. Workers reach only the hubs and DNS, and nothing reaches them.
networkPolicy:
  enabled: true
  # Required. The peers that may reach the partners' port, such as an ingress controller.
  partners: []
  # Required. Egress rules that lead to PostgreSQL.
  database: []
  # Required with metrics.enabled: the peers that may scrape.
  metrics: []
  # The peers that may reach the console. With none, use kubectl port-forward.
  console: []
  # Lets hubs reach public addresses, for agents' egress, images and DIDs.
  internet: true
  # More egress rules for hubs: a private object store, Vault or proxy.
  hubEgress: []
  dns:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: kube-system}
      podSelector:
        matchLabels: {k8s-app: kube-dns}
