# A broker of one node, with the parts of its objects that a takeover reads.
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata:
  name: mq
  namespace: shop
  uid: broker
  generation: 2
  annotations: {rabbitmq.com/version: 4.1.3}
  finalizers: [deletion.finalizers.rabbitmqclusters.rabbitmq.com]
spec:
  image: rabbitmq:4.1.3-management
  replicas: 1
  persistence: {storage: 1Gi}
status:
  observedGeneration: 2
  conditions: [{type: ReconcileSuccess, status: "True", reason: Success, lastTransitionTime: "2026-01-01T00:00:00Z"}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mq-server
  namespace: shop
  generation: 1
  ownerReferences: [{apiVersion: rabbitmq.com/v1beta1, kind: RabbitmqCluster, name: mq, uid: broker, controller: true}]
spec:
  replicas: 1
  serviceName: mq-nodes
  selector: {matchLabels: {app.kubernetes.io/name: mq}}
  template: {}
status: {replicas: 1, observedGeneration: 1, updateRevision: mq-server-a}
---
apiVersion: v1
kind: Pod
metadata:
  name: mq-server-0
  namespace: shop
  uid: pod
  labels: {app.kubernetes.io/name: mq, controller-revision-hash: mq-server-a}
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: mq-server, uid: set, controller: true}]
spec:
  nodeName: node
  containers: [{name: rabbitmq, image: "rabbitmq:4.1.3-management"}]
  volumes: [{name: persistence, persistentVolumeClaim: {claimName: persistence-mq-server-0}}]
status:
  phase: Running
  podIP: 192.0.2.7
  conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: persistence-mq-server-0
  namespace: shop
  uid: claim
  labels: {app.kubernetes.io/name: mq}
  ownerReferences: [{apiVersion: rabbitmq.com/v1beta1, kind: RabbitmqCluster, name: mq, uid: broker, controller: true}]
spec: {resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: Service
metadata:
  name: mq
  namespace: shop
  uid: service
  labels: {app.kubernetes.io/name: mq, app.kubernetes.io/component: rabbitmq, app.kubernetes.io/part-of: rabbitmq}
  annotations: {example.com/internal: "true"}
  ownerReferences:
    - {apiVersion: rabbitmq.com/v1beta1, kind: RabbitmqCluster, name: mq, uid: broker, controller: true, blockOwnerDeletion: true}
  managedFields:
    - manager: manager
      operation: Update
      fieldsV1:
        f:metadata: {f:annotations: {f:example.com/internal: {}}, f:ownerReferences: {'k:{"uid":"broker"}': {}}}
        f:spec: {f:selector: {}}
    - {manager: balancer, operation: Update, fieldsV1: {f:spec: {f:loadBalancerIP: {}}}}
spec:
  selector: {app.kubernetes.io/name: mq}
  ports: [{name: amqp, port: 5672}]
---
apiVersion: v1
kind: Secret
metadata:
  name: mq-default-user
  namespace: shop
  uid: login
  ownerReferences: [{apiVersion: rabbitmq.com/v1beta1, kind: RabbitmqCluster, name: mq, uid: broker, controller: true}]
# The user a, with the password b.
data: {username: YQ==, password: Yg==, default_user.conf: ZGVmYXVsdF91c2VyID0gYQpkZWZhdWx0X3Bhc3MgPSBiCg==}
