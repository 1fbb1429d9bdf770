# Only namespaces labelled sortyard-client=true may call, and the server may call nobody.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sortyard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sortyard
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              sortyard-client: "true"
      ports:
        - port: 8000
