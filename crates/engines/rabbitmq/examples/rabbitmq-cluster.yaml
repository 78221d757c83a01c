# A broker in the manifest of RabbitMQ's cluster operator. Applications find it through the Secret `events-default-user`.
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata:
  name: events
spec:
  replicas: 3
  resources:
    requests: {cpu: 200m, memory: 640Mi}
    limits: {cpu: "1", memory: 640Mi}
  persistence:
    storage: 5Gi # deleting the RabbitmqCluster deletes its volumes
  rabbitmq:
    additionalPlugins: [rabbitmq_mqtt]
    additionalConfig: |
      consumer_timeout = 3600000
