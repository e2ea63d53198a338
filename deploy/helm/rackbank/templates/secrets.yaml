{{- /*
The keys are made once. They outlive `helm uninstall`, as the nodes' history does, and can't be
changed: a tool that renders new ones is refused, and so doesn't split the cluster.
*/ -}}
{{- if .Values.createKeys }}
{{- $name := include "rackbank.name" . }}
{{- $operator := (lookup "v1" "Secret" .Release.Namespace (print $name "-operator")).data }}
{{- $cluster := (lookup "v1" "Secret" .Release.Namespace (print $name "-cluster")).data }}
{{- $http := (lookup "v1" "Secret" .Release.Namespace (print $name "-http")).data }}
{{- if and $cluster (not $operator) }}
{{- fail (printf "the Secret %s-operator is missing; restore it, or for a new cluster, uninstall and delete %s-cluster too" $name $name) }}
{{- end }}
{{- $operator = $operator | default (dict "operator.key" (genPrivateKey "ed25519" | b64enc)) }}
{{- if not $cluster }}
{{- $public := genCAWithKey "rackbank operator" 36500 (index $operator "operator.key" | b64dec) }}
{{- $cluster = dict "cluster.key" (randBytes 32 | b64enc) "operator.pem" ($public.Cert | b64enc) }}
{{- end }}
{{- $http = $http | default (dict "token" (randAlphaNum 43 | b64enc)) }}
{{- range $suffix, $data := dict "-operator" $operator "-cluster" $cluster "-http" $http }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "rackbank.metadata" (list $ $suffix) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
immutable: true
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
