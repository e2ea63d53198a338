{{/* The start of every object's name. It leaves room for a suffix in a label of 63 characters. */}}
{{- define "rackbank.name" -}}
{{- $name := contains "rackbank" .Release.Name | ternary .Release.Name (printf "%s-rackbank" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "rackbank.releaseLabels" -}}
app.kubernetes.io/name: rackbank
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rackbank.agentLabels" -}}
{{ include "rackbank.releaseLabels" . }}
app.kubernetes.io/component: agent
{{- end }}

{{- define "rackbank.labels" -}}
{{ include "rackbank.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root context, and the name's suffix. */}}
{{- define "rackbank.metadata" -}}
{{- $root := first . -}}
name: {{ include "rackbank.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "rackbank.labels" $root | nindent 2 }}
{{- end }}

{{- define "rackbank.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "rackbank.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* What an agent reads only when it starts. */}}
{{- define "rackbank.settings" -}}
{{- $selector := list -}}
{{- range $key, $value := include "rackbank.agentLabels" . | fromYaml -}}
{{- $selector = append $selector (printf "%s=%s" $key $value) -}}
{{- end -}}
{{- dict "format" 1 "period" (float64 .Values.period) "port" (int .Values.port) "namespace" .Release.Namespace "selector" (join "," $selector) "topology_labels" .Values.topologyLabels | toJson -}}
{{- end }}

{{- define "rackbank.mode" -}}
mode = {{ .Values.mode | toJson }}
[nodes]
{{- range $mode, $nodes := .Values.nodeModes }}
{{ $mode }} = {{ $nodes | toJson }}
{{- end }}
{{- end }}

{{- define "rackbank.files" -}}
chart.json: {{ include "rackbank.settings" . | toJson }}
policy.toml: {{ .Values.policy | toJson }}
mode.toml: {{ include "rackbank.mode" . | toJson }}
{{- end }}

{{/* The fields that both Jobs' pods have. */}}
{{- define "rackbank.jobPod" -}}
restartPolicy: Never
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ .Values.imagePullSecrets | toJson }}
nodeSelector: {{ merge (dict) .Values.jobs.nodeSelector .Values.nodeSelector | toJson }}
tolerations: {{ .Values.jobs.tolerations | toJson }}
{{- end }}
