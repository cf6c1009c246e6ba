{{- with .Values.runtimeClass }}
{{- if .create }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "lazaret.selector" $ | nindent 4 }}
handler: {{ quote .handler }}
overhead:
  podFixed: {{ toJson .overhead }}
{{- end }}
{{- end }}
