{{- $name := include "lazaret.name" . }}
{{- $hub := .Values.hub }}
{{- $database := .Values.database }}
{{- $config := include "lazaret.hubConfig" . }}
{{- $scheme := .Values.tlsSecret | empty | ternary "HTTP" "HTTPS" }}
{{- $_ := required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository }}
{{- $_ := required "set publicUrl to the URL at which partners reach the hub" .Values.publicUrl }}
{{- $_ := required "set database.url to postgres://USER@HOST/NAME" $database.url }}
{{- if regexMatch "^[^/]*//[^/@]*:[^/]*@|[?&]password=" $database.url }}
{{- fail "database.url goes into a ConfigMap; put its password in database.passwordSecret" }}
{{- end }}
{{- if eq (empty .Values.keys.secret) (empty .Values.keys.claim) }}
{{- fail "set one of keys.secret and keys.claim" }}
{{- end }}
{{- $metrics := .Values.metrics }}
{{- $console := .Values.console }}
{{- if and $metrics.enabled (not $metrics.tokenSecret) (not .Values.networkPolicy.enabled) }}
{{- fail "with no network policy any pod could read the metrics; set metrics.tokenSecret" }}
{{- end }}
{{- $annotations := dict "checksum/config" (list $config $hub.files | toJson | sha256sum) }}
{{- if and $metrics.enabled $metrics.annotations }}
{{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464") }}
{{- end }}
{{- /* Secrets by the folder of /run/lazaret in which they appear. An empty name is left out. */}}
{{- $mounted := dict "tls" .Values.tlsSecret "metrics" (and $metrics.enabled $metrics.tokenSecret) }}
{{- $_ := set $mounted "traces" (and .Values.traces.endpoint .Values.traces.tokenSecret) }}
{{- $_ := set $mounted "console" (and $console.enabled $console.tlsSecret) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lazaret.metadata" (list . "-hub") | nindent 2 }}
  annotations: {{ toJson $hub.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lazaret.metadata" (list . "-hub") | nindent 2 }}
data:
  lazaret.toml: |
    {{- $config | nindent 4 }}
  {{- range $path, $text := $hub.files }}
  file-{{ sha256sum $path | trunc 16 }}: {{ toJson $text }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lazaret.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson $hub.service.annotations }}
spec:
  type: {{ $hub.service.type }}
  selector:
    {{- include "lazaret.hubs" . | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ int $hub.service.port }}, targetPort: partners}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lazaret.metadata" (list . "-cluster") | nindent 2 }}
spec:
  clusterIP: None
  # A replica may need a worker to load its agents, and keeps its workers while it drains.
  publishNotReadyAddresses: true
  selector:
    {{- include "lazaret.hubs" . | nindent 4 }}
  ports:
    - {name: cluster, port: 7421, targetPort: cluster}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "lazaret.metadata" (list . "-hub") | nindent 2 }}
spec:
  maxUnavailable: {{ $hub.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lazaret.hubs" . | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "lazaret.metadata" (list . "-hub") | nindent 2 }}
spec:
  replicas: {{ int $hub.replicas }}
  serviceName: {{ $name }}-cluster
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "lazaret.hubs" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lazaret.hubs" . | nindent 8 }}
      annotations: {{ merge $annotations $hub.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $name }}-hub
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      priorityClassName: {{ quote $hub.priorityClassName }}
      nodeSelector: {{ toJson $hub.nodeSelector }}
      tolerations: {{ toJson $hub.tolerations }}
      # Whoever gets out of a sandbox onto its node must find no key there.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: lazaret/pool, operator: DoesNotExist}]
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "lazaret.hubs" $ | nindent 14 }}
        {{- end }}
      # Running tasks get 30 s, and those that wait for input are saved.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Or each start would change the modes of the files in images.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Links, unlike copies, follow a ConfigMap or a Secret as it changes.
        - name: link
          {{- include "lazaret.image" (list . $hub.imageTag) | nindent 10 }}
          command:
            - sh
            - -euc
            - |
              mkdir -p -m 700 .lazaret
              ln -sfT /etc/lazaret/lazaret.toml lazaret.toml
              ln -sfT /run/lazaret/keys .lazaret/keys
          workingDir: /var/lib/lazaret/hub
          resources: {{ toJson $hub.resources }}
          securityContext:
            {{- include "lazaret.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lazaret/hub}
      containers:
        - name: hub
          {{- include "lazaret.image" (list . $hub.imageTag) | nindent 10 }}
          args: [serve, {{ include "lazaret.logs" . }}]
          workingDir: /var/lib/lazaret/hub
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: LAZARET_CLUSTER_ADDRESS
              value: $(POD_NAME).{{ include "lazaret.domain" . }}:7421
            {{- with $database.passwordSecret }}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $database.passwordKey }}}}
            {{- end }}
            {{- if $database.caSecret }}
            - {name: PGSSLROOTCERT, value: /run/lazaret/database/ca.crt}
            {{- end }}
            {{- range $hub.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.objects.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: partners, containerPort: 7420}
            - {name: cluster, containerPort: 7421}
            {{- if $console.enabled }}
            - {name: console, containerPort: 7422}
            {{- end }}
            {{- if $metrics.enabled }}
            - {name: metrics, containerPort: 9464}
            {{- end }}
          startupProbe:
            httpGet: {path: /.well-known/jwks.json, port: partners, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: {{ div $hub.startupSeconds 2 }}
          # Not /healthz, which fails while the database is away. A restart would not bring that back.
          livenessProbe:
            httpGet: {path: /.well-known/jwks.json, port: partners, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /healthz, port: partners, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Until proxies have heard that it is going.
            preStop: {sleep: {seconds: 5}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $hub.resources }}
          securityContext:
            {{- include "lazaret.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lazaret/hub}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/lazaret, readOnly: true}
            - {name: keys, mountPath: /run/lazaret/keys, readOnly: {{ empty .Values.keys.claim }}}
            {{- range $folder, $secret := $mounted }}
            {{- if $secret }}
            - {name: {{ $folder }}, mountPath: /run/lazaret/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if $database.caSecret }}
            - {name: database, mountPath: /run/lazaret/database, readOnly: true}
            {{- end }}
            {{- range $hub.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap:
            name: {{ $name }}-hub
            defaultMode: 0555
            items:
              - {key: lazaret.toml, path: lazaret.toml}
              {{- range $path, $_ := $hub.files }}
              - {key: file-{{ sha256sum $path | trunc 16 }}, path: {{ quote $path }}}
              {{- end }}
        - name: keys
          {{- with .Values.keys.claim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          secret: {secretName: {{ quote .Values.keys.secret }}, defaultMode: 0440}
          {{- end }}
        {{- range $folder, $secret := $mounted }}
        {{- if $secret }}
        - name: {{ $folder }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
        {{- with $database.caSecret }}
        - name: database
          secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
        {{- range $hub.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $hub.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote $hub.storage.size }}}}
