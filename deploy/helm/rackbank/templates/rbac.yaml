{{- $name := printf "%s:%s" .Release.Namespace (include "rackbank.name" .) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rackbank.metadata" (list . "") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "rackbank.labels" . | nindent 4 }}
rules:
  # Each agent watches its own node's pods, and lists a few agents' pods as seeds.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # For its node's topology labels.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "rackbank.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "rackbank.name" . }}
    namespace: {{ .Release.Namespace | quote }}
