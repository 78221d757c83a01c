# People uninstall the cluster operator after a takeover, and GitOps tools install it again.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ .name }}, labels: {ashlar.dev/part: rabbitmq-adoption}}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: [v1]
        resources: [customresourcedefinitions]
        resourceNames: [{{ .crd }}]
        operations: [UPDATE, DELETE]
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [CREATE, UPDATE]
      - apiGroups: [rabbitmq.com]
        apiVersions: ["*"]
        resources: [rabbitmqclusters, rabbitmqclusters/status]
        operations: [UPDATE]
  validations:
    - expression: request.operation != 'DELETE'
      message: >-
        Deleting this CRD would delete every broker that Ashlar runs. If they are to go, first delete the
        ValidatingAdmissionPolicy {{ .name }}.
    - expression: >-
        request.resource.group != 'apiextensions.k8s.io' || request.operation == 'DELETE' ||
        !has(object.metadata.annotations) || !('{{ .generator }}' in object.metadata.annotations)
      message: &adopted >-
        Ashlar has adopted the RabbitmqClusters. `ashlar adopt --from rabbitmq --undo` gives them back to RabbitMQ's
        cluster operator.
    - expression: >-
        request.resource.group != 'admissionregistration.k8s.io' || !has(object.webhooks) ||
        !object.webhooks.exists(webhook, has(webhook.clientConfig.service) && has(webhook.clientConfig.service.path) &&
        webhook.clientConfig.service.path.endsWith('{{ .webhookPath }}'))
      message: *adopted
    # The cluster operator adds its finalizer before it changes anything, whichever account it has.
    - expression: >-
        request.resource.group != 'rabbitmq.com' ||
        !has(object.metadata.finalizers) || !('{{ .finalizer }}' in object.metadata.finalizers) ||
        has(oldObject.metadata.finalizers) && '{{ .finalizer }}' in oldObject.metadata.finalizers
      message: *adopted
    - expression: {{ print "request.resource.group != 'rabbitmq.com' || !(request.userInfo.username in " (toJson .users) ")" | toJson }}
      message: *adopted
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ .name }}, labels: {ashlar.dev/part: rabbitmq-adoption}}
spec: {policyName: {{ .name }}, validationActions: [Deny]}
