apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sortyard
labels:
  - pairs:
      app.kubernetes.io/name: sortyard
    includeSelectors: true
resources:
  - namespace.yaml
  - statefulset.yaml
  - services.yaml
  - networkpolicy.yaml
images:
  # No public image exists. Push your own build, and name it here.
  - name: sortyard
    newName: registry.invalid/sortyard
    newTag: 0.1.0
# Both get a hash in their names, so a change restarts the pods.
configMapGenerator:
  - name: sortyard-settings
    literals:
      - SORTYARD_DEVICE=cuda
      - SORTYARD_API_KEYS_FILE=/etc/sortyard/api-keys
      # Below terminationGracePeriodSeconds, less the preStop pause.
      - SORTYARD_DRAIN_TIMEOUT=25
      # Below the state volume's size, so that the catalogue always has room.
      - SORTYARD_DISK_LIMIT=180GiB
secretGenerator:
  # There is no default key: the build fails until you write this file, which git ignores.
  - name: sortyard-keys
    files: [api-keys]
