# Deleting a CRD deletes its objects, and with them the databases.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: ashlar-crds, labels: {ashlar.dev/part: adoption}}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [apiextensions.k8s.io], apiVersions: [v1], resources: [customresourcedefinitions], operations: [DELETE]}
  validations:
    - expression: >-
        !oldObject.metadata.name.endsWith('.kubeblocks.io') ||
        has(oldObject.metadata.annotations) && 'controller-gen.kubebuilder.io/version' in oldObject.metadata.annotations
      message: Ashlar runs databases with this CRD. If they are to go, first delete the ValidatingAdmissionPolicy ashlar-crds.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: ashlar-crds, labels: {ashlar.dev/part: adoption}}
spec: {policyName: ashlar-crds, validationActions: [Deny]}
{{- if .users }}
---
# A Helm upgrade or a GitOps tool may start KubeBlocks again, or widen its namespaces.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: ashlar-adopted, labels: {ashlar.dev/part: adoption}}
spec:
  matchConstraints:
    {{- if .namespaces }}
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .namespaces }}}]
    {{- end }}
    resourceRules:
      - apiGroups: ["*"]
        apiVersions: ["*"]
        resources: ["*/*"]
        operations: ["*"]
        scope: {{ if .namespaces }}Namespaced{{ else }}"*"{{ end }}
  matchConditions:
    - {name: kubeblocks, expression: {{ print "request.userInfo.username in " (toJson .users) | toJson }}}
  validations:
    - expression: "false"
      message: Ashlar has adopted this, so KubeBlocks may not change it. See docs/migrating.md for the way back.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: ashlar-adopted, labels: {ashlar.dev/part: adoption}}
spec: {policyName: ashlar-adopted, validationActions: [Deny]}
{{- end }}
