# Any ready replica. Affinity is best effort: see "More than one replica" in docs/deployment.md.
apiVersion: v1
kind: Service
metadata:
  name: sortyard
spec:
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP:
      timeoutSeconds: 86400 # the most allowed
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# One name for each replica, as in sortyard-0.sortyard-replicas, which always leads to its jobs and datasets.
apiVersion: v1
kind: Service
metadata:
  name: sortyard-replicas
spec:
  clusterIP: None
  # A replica that is replacing its worker is not ready, but still answers for what it holds.
  publishNotReadyAddresses: true
  ports:
    - name: http
      port: 8000
      targetPort: http
