{{- $name := include "lazaret.name" . }}
{{- $workers := .Values.workers }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lazaret.metadata" (list . "-worker") | nindent 2 }}
automountServiceAccountToken: false
{{- range $poolName, $written := $workers.pools }}
{{- $pool := deepCopy $workers.defaults }}
{{- range $key, $value := $written }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- if $pool.enabled }}
{{- if and (not $pool.privileged) (or $pool.gpus $pool.runtimeClassName (without $pool.tiers "process" "gvisor")) }}
{{- fail (printf "workers.pools.%s needs `privileged: true` for virtual machines, GPUs or a runtime class" $poolName) }}
{{- end }}
{{- if and (eq $poolName "gpu") (not $pool.gpus) }}
{{- fail "list the nodes' PCI addresses in workers.pools.gpu.gpus" }}
{{- end }}
{{- $suffix := printf "-worker-%s" $poolName }}
{{- $own := printf "%s_%s_%s" $.Release.Namespace $.Release.Name $poolName }}
{{- $config := include "lazaret.workerConfig" (list $ $pool) }}
{{- $hostPaths := concat $pool.hostPaths (empty $pool.gpus | ternary list (list "/dev/vfio" "/var/lib/lazaret/gpus")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lazaret.metadata" (list $ $suffix) | nindent 2 }}
data:
  lazaret.toml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "lazaret.metadata" (list $ $suffix) | nindent 2 }}
spec:
  # A worker listens on nothing that could be probed. It exits if it cannot work, which stops a rollout.
  minReadySeconds: 20
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $pool.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "lazaret.workers" $ | nindent 6 }}
      lazaret/pool: {{ quote $poolName }}
  template:
    metadata:
      labels:
        {{- include "lazaret.workers" $ | nindent 8 }}
        lazaret/pool: {{ quote $poolName }}
      annotations: {{ merge (dict "checksum/config" (sha256sum $config)) $pool.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $name }}-worker
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      priorityClassName: {{ quote $pool.priorityClassName }}
      {{- with $pool.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ merge (dict "lazaret/pool" $poolName) $pool.nodeSelector | toJson }}
      tolerations: {{ prepend $pool.tolerations (dict "key" "lazaret/pool" "operator" "Exists") | toJson }}
      terminationGracePeriodSeconds: {{ add $pool.drainSeconds 30 }}
      {{- if not $pool.privileged }}
      hostUsers: false
      {{- end }}
      initContainers:
        - name: prepare
          {{- include "lazaret.image" (list $ $pool.imageTag) | nindent 10 }}
          command:
            - sh
            - -euc
            - |
              ln -sfT /etc/lazaret/lazaret.toml lazaret.toml
              {{- if not $pool.privileged }}
              chown 65532:65532 .
              lazaret doctor --print seccomp > /run/lazaret/seccomp/profile.json
              {{- end }}
          workingDir: /var/lib/lazaret/worker
          resources: {{ toJson $pool.resources }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lazaret/worker}
            {{- if not $pool.privileged }}
            - {name: seccomp, mountPath: /run/lazaret/seccomp}
            {{- end }}
      containers:
        - name: worker
          {{- include "lazaret.image" (list $ $pool.imageTag) | nindent 10 }}
          args: [worker, {{ include "lazaret.logs" $ }}]
          workingDir: /var/lib/lazaret/worker
          env:
            - name: LAZARET_JOIN_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote $workers.joinSecret }}, key: token, optional: true}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $pool.resources }}
          securityContext:
            {{- if $pool.privileged }}
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "lazaret.unprivileged" $ | nindent 12 }}
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            # These three let it make sandboxes; see docs/sandbox.md.
            procMount: Unmasked
            appArmorProfile: {type: Unconfined}
            seccompProfile: {type: Localhost, localhostProfile: lazaret/{{ $own }}/profile.json}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lazaret/worker}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/lazaret, readOnly: true}
            {{- range $index, $path := $hostPaths }}
            - {name: host-{{ $index }}, mountPath: {{ quote $path }}}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: {{ $name }}{{ $suffix }}}
        - name: state
          hostPath: {path: {{ printf "%s/%s" $workers.stateDirectory $own | quote }}, type: DirectoryOrCreate}
        {{- if not $pool.privileged }}
        - name: seccomp
          hostPath: {path: {{ printf "%s/seccomp/lazaret/%s" $workers.kubeletDirectory $own | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range $index, $path := $hostPaths }}
        - name: host-{{ $index }}
          hostPath: {path: {{ quote $path }}, type: {{ has $path $pool.hostPaths | ternary "Directory" "DirectoryOrCreate" }}}
        {{- end }}
{{- end }}
{{- end }}
