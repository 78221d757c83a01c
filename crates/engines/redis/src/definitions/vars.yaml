    # The end of every ComponentDefinition's vars: its account, and the addresses that it may advertise.
    - name: CLUSTER_UID
      valueFrom: {clusterVarRef: {clusterUID: Required}}
    - name: REDIS_DEFAULT_USER
      valueFrom: {credentialVarRef: {name: default, username: Required}}
    - name: REDIS_DEFAULT_PASSWORD
      valueFrom: {credentialVarRef: {name: default, password: Required}}
    - name: REDIS_HOST_NETWORK_PORT
      valueFrom:
        hostNetworkVarRef:
          optional: true
          container: {name: ${container}, port: {name: ${container}, option: Optional}}
    - name: ADVERTISED_TYPE
      valueFrom: {serviceVarRef: {name: ${service}-advertised, optional: true, serviceType: Optional}}
    - name: ADVERTISED_HOSTS
      valueFrom: {serviceVarRef: {name: ${service}-advertised, optional: true, loadBalancer: Optional}}
    - name: ADVERTISED_PORTS
      valueFrom:
        serviceVarRef:
          {name: ${service}-advertised, optional: true, port: {name: ${service}-advertised, option: Optional}}
    - name: LB_ADVERTISED_TYPE
      valueFrom: {serviceVarRef: {name: ${service}-lb-advertised, optional: true, serviceType: Optional}}
    - name: LB_ADVERTISED_HOSTS
      valueFrom: {serviceVarRef: {name: ${service}-lb-advertised, optional: true, loadBalancer: Optional}}
    - name: LB_ADVERTISED_PORTS
      valueFrom:
        serviceVarRef:
          {name: ${service}-lb-advertised, optional: true, port: {name: ${service}-advertised, option: Optional}}
