        ports:
          - {name: mysql, containerPort: 3306}
        volumeMounts:
          - {name: data, mountPath: /var/lib/mysql}
          - {name: mysql-config, mountPath: /etc/mysql/conf.d}
          - {name: run, mountPath: /var/run/mysqld}
          - {name: scratch, mountPath: /tmp}
  description: A primary and any number of replicas, with semi-synchronous commits and automatic failover.
  agentRevisions:
    - revision: 1
      protections: >-
        the refusal of tables that are not InnoDB, events that follow the primary, time zones, the repair of passwords
        and overridden settings, a grace period for old passwords, a flush of the archive at a stop, the checks for
        stale and damaged replicas, and a restart without the operator
  configs:
    - name: mysql-replication-config
      template: mysql-config-template-1.0.0
      namespace: ashlar-system
      volumeName: mysql-config
      restartOnFileChange: true
      reconfigure:
        exec: {command: [/ashlar/bin/ashlar-agent, driver, reconfigure]}
  services:
    - name: default
      roleSelector: primary
      spec:
        ports:
          - {name: mysql, port: 3306, targetPort: mysql}
    - name: ro
      serviceName: ro
      roleSelector: secondary
      spec:
        ports:
          - {name: mysql, port: 3306, targetPort: mysql}
  vars:
    - name: MEMORY_LIMIT
      valueFrom: {resourceVarRef: {memoryLimit: Required}}
    - name: MYSQL_ROOT_USER
      valueFrom: {credentialVarRef: {name: root, username: Required}}
    - name: MYSQL_ROOT_PASSWORD
      valueFrom: {credentialVarRef: {name: root, password: Required}}
    - name: MYSQL_REPLICATION_PASSWORD
      valueFrom: {credentialVarRef: {name: kbreplicator, password: Required}}
