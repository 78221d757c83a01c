# Three RabbitMQ nodes in one cluster: quorum queues keep working while any one of them is away.
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata:
  name: broker
spec:
  clusterDef: rabbitmq
  topology: clustermode
  terminationPolicy: Delete # deleting the Cluster deletes its volumes
  componentSpecs:
    - name: rabbitmq
      replicas: 3
      resources:
        requests: {cpu: 200m, memory: 512Mi}
        limits: {cpu: "1", memory: 512Mi}
      volumeClaimTemplates:
        - name: data
          spec:
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 2Gi}
