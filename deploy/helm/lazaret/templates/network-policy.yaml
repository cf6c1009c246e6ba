{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- /* In a rule, an empty list of peers means everyone. */}}
{{- range $key, $value := pick . "partners" "database" "dns" }}
{{- if not $value }}
{{- fail (printf "set networkPolicy.%s; values.yaml says what it takes" $key) }}
{{- end }}
{{- end }}
{{- if and $.Values.metrics.enabled (not .metrics) }}
{{- fail "set networkPolicy.metrics to the peers that may scrape" }}
{{- end }}
{{- $dns := dict "to" .dns "ports" (list (dict "port" 53 "protocol" "UDP") (dict "port" 53 "protocol" "TCP")) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lazaret.metadata" (list $ "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lazaret.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    - {{ toJson $dns }}
    - ports: [{port: 7421}]
      to:
        - podSelector:
            matchLabels:
              {{- include "lazaret.hubs" $ | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lazaret.metadata" (list $ "-hub") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lazaret.hubs" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7420}]
      from: {{ toJson .partners }}
    - ports: [{port: 7421}]
      from:
        - podSelector:
            matchLabels:
              {{- include "lazaret.selector" $ | nindent 14 }}
    {{- if $.Values.metrics.enabled }}
    - ports: [{port: 9464}]
      from: {{ toJson .metrics }}
    {{- end }}
    {{- if and $.Values.console.enabled .console }}
    - ports: [{port: 7422}]
      from: {{ toJson .console }}
    {{- end }}
  egress:
    {{- range concat .database .hubEgress }}
    - {{ toJson . }}
    {{- end }}
    {{- if .internet }}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    {{- end }}
{{- end }}
{{- end }}
