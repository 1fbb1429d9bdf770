# Whoever reaches a scheduler or a worker can run code on it, so mutual TLS has this second fence.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sortyard-scheduler
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: scheduler}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: sortyard}
        - podSelector:
            matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: worker}
      ports:
        - port: 8786
    # The operator, to the HTTP port that has no routes.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
      ports:
        - port: 8787
  egress:
    - to:
        - podSelector:
            matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: worker}
---
# A worker listens on a random port, so the rules that lead to one name none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sortyard-workers
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: worker}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: scheduler}
        - podSelector:
            matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: worker}
  egress:
    - to:
        - podSelector:
            matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: worker}
---
# The server and the workers may look up and call the scheduler. Policies add up, so this widens the server's own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sortyard-to-scheduler
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [sortyard, sortyard-dask]}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {dask.org/cluster-name: sortyard, dask.org/component: scheduler}
      ports:
        - port: 8786
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
