        env:
          # So that `kubectl exec ... psql` works.
          - {name: PGHOST, value: /var/run/postgresql}
          - {name: PGDATA, value: /home/postgres/pgdata/pgroot/data}
        ports:
          - {name: tcp-postgresql, containerPort: 5432}
        volumeMounts:
          - {name: data, mountPath: /home/postgres/pgdata}
          - {name: postgresql-config, mountPath: /home/postgres/conf}
          - {name: run, mountPath: /var/run/postgresql}
          - {name: scratch, mountPath: /tmp}
          - {name: dshm, mountPath: /dev/shm}
    volumes:
      - {name: dshm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
  description: A primary and any number of replicas, with synchronous commits and automatic failover.
  agentRevisions:
    - revision: 1
      protections: >-
        slots that follow the primary and hold WAL, the check for unlogged tables, its own login, the repair of
        passwords and overridden settings, a flush of the archive at a stop, the checks for stale and damaged
        replicas, and a restart without the operator
  configs:
    - name: postgresql-configuration
      template: postgresql-config-template-1.0.0
      namespace: ashlar-system
      volumeName: postgresql-config
      restartOnFileChange: true
      reconfigure:
        exec: {command: [/ashlar/bin/ashlar-agent, driver, reconfigure]}
  services:
    - name: postgresql
      serviceName: postgresql
      roleSelector: primary
      spec:
        ports:
          - {name: tcp-postgresql, port: 5432, targetPort: tcp-postgresql}
    - name: ro
      serviceName: ro
      roleSelector: secondary
      spec:
        ports:
          - {name: tcp-postgresql, port: 5432, targetPort: tcp-postgresql}
  vars:
    - name: MEMORY_LIMIT
      valueFrom: {resourceVarRef: {memoryLimit: Required}}
    - name: POSTGRES_USER
      valueFrom: {credentialVarRef: {name: postgres, username: Required}}
    - name: POSTGRES_PASSWORD
      valueFrom: {credentialVarRef: {name: postgres, password: Required}}
    - name: REPLICATION_PASSWORD
      valueFrom: {credentialVarRef: {name: kbreplicator, password: Required}}
