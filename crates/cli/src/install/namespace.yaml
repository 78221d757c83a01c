apiVersion: v1
kind: Namespace
metadata:
  name: ashlar-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
