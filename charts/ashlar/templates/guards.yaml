{{- /* For Helm alone. `ashlar install` makes the same checks itself. */ -}}
{{- if not .Values.image }}
  {{- fail "set image to the name under which your nodes pull Ashlar's image" }}
{{- end }}
{{- range $controller, $name := dict "clusters" "clusters.apps.kubeblocks.io" "topology" "queues.rabbitmq.com" }}
  {{- $crd := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
  {{- if and (has $controller $.Values.controllers) (dig "metadata" "annotations" "controller-gen.kubebuilder.io/version" "" $crd) }}
    {{- fail (printf "the CRD %s is another operator's; leave %s out of controllers" $name $controller) }}
  {{- end }}
{{- end }}
