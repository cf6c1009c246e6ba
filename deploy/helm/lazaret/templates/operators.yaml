{{- if .Values.console.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lazaret.metadata" (list . "-console") | nindent 2 }}
spec:
  selector:
    {{- include "lazaret.hubs" . | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ include "lazaret.name" . }}-hub-0
  ports:
    - {name: {{ .Values.console.tlsSecret | empty | ternary "http" "https" }}, port: 7422, targetPort: console}
{{- end }}
{{- with .Values.metrics }}
{{- if and .enabled .podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "lazaret.metadata" (list $ "") | nindent 2 }}
    {{- range $key, $value := .podMonitor.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "lazaret.hubs" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote .podMonitor.interval }}
      {{- with .tokenSecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: token}
      {{- end }}
{{- end }}
{{- end }}
