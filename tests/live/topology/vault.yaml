# A Vault with a private CA. It starts sealed, and may ask the API server whose token it was given.
apiVersion: v1
kind: ServiceAccount
metadata: {name: vault}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: __NS__}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects: [{kind: ServiceAccount, name: vault, namespace: __NS__}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: vault}
data:
  server.hcl: |
    disable_mlock = true
    storage "inmem" {}
    listener "tcp" {
      address       = "0.0.0.0:8200"
      tls_cert_file = "/vault/tls/tls.crt"
      tls_key_file  = "/vault/tls/tls.key"
    }
---
apiVersion: v1
kind: Service
metadata: {name: vault}
spec:
  selector: {app: vault}
  ports: [{port: 8200}]
---
apiVersion: v1
kind: Pod
metadata:
  name: vault
  labels: {app: vault}
spec:
  serviceAccountName: vault
  enableServiceLinks: false
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 100, runAsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: vault
      image: docker.io/hashicorp/vault:1.21.4
      command: [vault, server, -config=/vault/config]
      env:
        - {name: VAULT_ADDR, value: "https://127.0.0.1:8200"}
        - {name: VAULT_CACERT, value: /vault/tls/ca.crt}
      readinessProbe: {tcpSocket: {port: 8200}, periodSeconds: 1}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: config, mountPath: /vault/config}
        - {name: tls, mountPath: /vault/tls}
  volumes:
    - {name: config, configMap: {name: vault}}
    - {name: tls, secret: {secretName: vault-tls}}
