# The server of ../kubernetes, with a Dask cluster behind it. Needs the Dask operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sortyard
resources:
  - ../kubernetes
  - daskcluster.yaml
  - data.yaml
  - networkpolicy.yaml
patches:
  - path: server.yaml
# Every role must run one image, so it is named once, in ../kubernetes.
replacements:
  - source:
      kind: StatefulSet
      name: sortyard
      fieldPath: spec.template.spec.containers.[name=sortyard].image
    targets:
      - select:
          kind: DaskCluster
        fieldPaths:
          - spec.scheduler.spec.containers.[name=scheduler].image
          - spec.worker.spec.containers.[name=worker].image
# A hash would restart the server alone: the operator never updates the pods that it has made.
generatorOptions:
  disableNameSuffixHash: true
# The build fails until make-certificates has written tls/, which git ignores.
secretGenerator:
  - name: sortyard-tls-scheduler
    files: [tls/ca.crt, tls/scheduler.crt, tls/scheduler.key]
  - name: sortyard-tls-worker
    files: [tls/ca.crt, tls/worker.crt, tls/worker.key]
  - name: sortyard-tls-client
    files: [tls/ca.crt, tls/client.crt, tls/client.key]
