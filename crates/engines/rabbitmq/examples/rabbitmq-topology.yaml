# A vhost with an exchange, a queue and a user, in the broker of rabbitmq.yaml.
# The user's name and password are generated into the Secret shop-user-credentials.
apiVersion: rabbitmq.com/v1beta1
kind: Vhost
metadata:
  name: shop
spec:
  name: shop
  rabbitmqClusterReference: {name: broker}
---
apiVersion: rabbitmq.com/v1beta1
kind: Exchange
metadata:
  name: events
spec:
  name: events
  vhost: shop
  type: topic
  durable: true
  rabbitmqClusterReference: {name: broker}
---
apiVersion: rabbitmq.com/v1beta1
kind: Queue
metadata:
  name: orders
spec:
  name: orders
  vhost: shop
  type: quorum
  deleteIfEmpty: true # deleting this object waits until the queue is drained
  rabbitmqClusterReference: {name: broker}
---
apiVersion: rabbitmq.com/v1beta1
kind: Binding
metadata:
  name: orders
spec:
  vhost: shop
  source: events
  routingKey: order.#
  destination: orders
  destinationType: queue
  rabbitmqClusterReference: {name: broker}
---
apiVersion: rabbitmq.com/v1beta1
kind: User
metadata:
  name: shop
spec:
  rabbitmqClusterReference: {name: broker}
---
apiVersion: rabbitmq.com/v1beta1
kind: Permission
metadata:
  name: shop
spec:
  vhost: shop
  userReference: {name: shop}
  permissions: {write: ^events$, read: ^orders$}
  rabbitmqClusterReference: {name: broker}
