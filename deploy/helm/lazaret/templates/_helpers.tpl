{{/* Short enough to take a suffix, and then a StatefulSet's revision hash. */}}
{{- define "lazaret.name" -}}
{{- contains "lazaret" .Release.Name | ternary .Release.Name (printf "%s-lazaret" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "lazaret.selector" -}}
app.kubernetes.io/name: lazaret
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "lazaret.hubs" -}}
{{ include "lazaret.selector" . }}
app.kubernetes.io/component: hub
{{- end -}}

{{- define "lazaret.workers" -}}
{{ include "lazaret.selector" . }}
app.kubernetes.io/component: worker
{{- end -}}

{{/* Takes the root and a suffix for the name. */}}
{{- define "lazaret.metadata" -}}
{{- $root := first . -}}
name: {{ include "lazaret.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "lazaret.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* Takes the root and a tag that overrides the usual one. */}}
{{- define "lazaret.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
image: {{ printf "%s:%s" $image.repository (last . | default $image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{/* The headless Service, below which each replica has a name. */}}
{{- define "lazaret.domain" -}}
{{ include "lazaret.name" . }}-cluster.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "lazaret.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* Dotted keys open no table, so the operator's text can start with keys of the top level. */}}
{{- define "lazaret.hubConfig" -}}
listen = "0.0.0.0:7420"
public_url = {{ .Values.publicUrl | quote }}
{{- if .Values.tlsSecret }}
tls = { certificate = "/run/lazaret/tls/tls.crt", key = "/run/lazaret/tls/tls.key" }
{{- else }}
behind_proxy = true
{{- end }}
database = {{ .Values.database.url | quote }}
cluster.listen = "0.0.0.0:7421"
cluster.workers = true
{{- with .Values.objects }}
{{- range $key, $value := pick . "url" "endpoint" "region" }}
{{- if $value }}
objects.{{ $key }} = {{ $value | quote }}
{{- end }}
{{- end }}
{{- if .plainHttp }}
objects.plain_http = true
{{- end }}
{{- end }}
{{- with .Values.metrics }}
{{- if .enabled }}
metrics.listen = "0.0.0.0:9464"
{{- if .tokenSecret }}
metrics.secret = "chart-metrics"
secrets.chart-metrics.file = "/run/lazaret/metrics/token"
{{- else }}
metrics.public = true
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.traces }}
{{- if .endpoint }}
traces.endpoint = {{ quote .endpoint }}
traces.sample = {{ float64 .sample }}
{{- if .tokenSecret }}
traces.credential.secret = "chart-traces"
secrets.chart-traces.file = "/run/lazaret/traces/token"
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.console }}
{{- if .enabled }}
operators.listen = "0.0.0.0:7422"
operators.public_url = {{ required "set console.publicUrl to the URL at which operators reach it" .publicUrl | quote }}
{{- if .tlsSecret }}
operators.tls = { certificate = "/run/lazaret/console/tls.crt", key = "/run/lazaret/console/tls.key" }
{{- else }}
operators.behind_proxy = true
{{- end }}
{{- end }}
{{- end }}
{{ .Values.hub.config }}
{{- end -}}

{{/* Arguments, so that commands run with kubectl exec do not inherit them. */}}
{{- define "lazaret.logs" -}}
--log-format={{ .Values.logs.format }}, --log-level={{ .Values.logs.level }}
{{- end -}}

{{/* Takes the root and a pool. */}}
{{- define "lazaret.workerConfig" -}}
{{- $pool := last . -}}
worker.hubs = ["{{ include "lazaret.domain" (first .) }}:7421"]
worker.tiers = {{ toJson $pool.tiers }}
worker.sandboxes = {{ int $pool.sandboxes }}
worker.drain = "{{ int $pool.drainSeconds }}s"
{{- with $pool.gpus }}
gpus.devices = {{ toJson . }}
{{- end }}
{{ $pool.config }}
{{- end -}}
