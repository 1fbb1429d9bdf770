apiVersion: v1
kind: Namespace
metadata:
  name: sortyard
  labels:
    pod-security.kubernetes.io/enforce: restricted
