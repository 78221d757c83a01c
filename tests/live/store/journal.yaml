# A witness outside the Cluster: actions report to it, so their order is known and outlives the pods.
apiVersion: v1
kind: Pod
metadata:
  name: journal
  labels: {app: journal}
spec:
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  volumes: [{name: www, emptyDir: {}}]
  containers:
    - name: journal
      image: local/busybox:1
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: www, mountPath: /www}]
      workingDir: /www
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 10}
      command:
        - sh
        - -c
        - |
          mkdir cgi-bin
          touch journal
          echo db-store-0 >primary
          cat >cgi-bin/report <<'END'
          #!/bin/sh
          read -r what rest
          if [ -e "/www/refuse-$what" ]; then printf 'Status: 503 Refused\r\n\r\n'; exit; fi
          if [ "$what" = promote ]; then echo "$rest" >/www/next && mv /www/next /www/primary; fi
          echo "$what $rest" >>/www/journal
          printf 'Content-Type: text/plain\r\n\r\n'
          END
          chmod +x cgi-bin/report
          exec httpd -f -p 8080
---
apiVersion: v1
kind: Service
metadata: {name: journal}
spec:
  selector: {app: journal}
  ports: [{port: 80, targetPort: 8080}]
