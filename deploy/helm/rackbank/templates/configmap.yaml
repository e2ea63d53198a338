apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rackbank.metadata" (list . "") | nindent 2 }}
data:
  {{- include "rackbank.files" . | nindent 2 }}
