# A broker that Ashlar does not run: the official image, with TLS and a path prefix, and no volume.
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData:
  username: admin
  password: s3cret
  enabled_plugins: "[rabbitmq_federation, rabbitmq_management]."
  rabbitmq.conf: |
    default_user = admin
    default_pass = s3cret
    management.path_prefix = /mq
    management.tcp.port = 15672
    management.ssl.port = 15671
    management.ssl.certfile = /tls/tls.crt
    management.ssl.keyfile = /tls/tls.key
    disk_free_limit.absolute = 50MB
    log.console = true
---
apiVersion: v1
kind: Service
metadata: {name: foreign}
spec:
  selector: {app: foreign}
  ports:
    - {name: amqp, port: 5672}
    - {name: management, port: 15672}
    - {name: management-tls, port: 15671}
---
apiVersion: v1
kind: Pod
metadata:
  name: foreign
  labels: {app: foreign}
spec:
  enableServiceLinks: false
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: rabbitmq
      image: docker.io/library/rabbitmq:4.2.1-management
      env:
        - {name: RABBITMQ_CONFIG_FILE, value: /config/rabbitmq.conf}
        - {name: RABBITMQ_ENABLED_PLUGINS_FILE, value: /config/enabled_plugins}
        - {name: RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS, value: "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none +Q 4096"}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: config, mountPath: /config}
        - {name: tls, mountPath: /tls}
  volumes:
    - {name: config, secret: {secretName: login}}
    - {name: tls, secret: {secretName: tls}}
