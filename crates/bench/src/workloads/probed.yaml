# An engine whose pods have an agent, which probes every second.
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: probed}
spec:
  serviceVersion: 1.0.0
  podManagementPolicy: Parallel
  roles: [{name: leader, isExclusive: true, updatePriority: 2}, {name: follower, updatePriority: 1}]
  lifecycleActions:
    roleProbe: {periodSeconds: 1, exec: {command: [sh, -c, echo -n leader]}}
  runtime:
    terminationGracePeriodSeconds: 1
    containers: [{name: engine, image: 'local/busybox:1', command: [sleep, '86400']}]
