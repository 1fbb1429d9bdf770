# Sortyard beside one application, which reaches it by a Unix socket and moves arrays through shared memory.
# The application calls sortyard.Client(os.environ["SORTYARD_URL"]). The server listens on the pod's loopback only, so it
# needs no key. Name your own two images.
apiVersion: v1
kind: Pod
metadata:
  name: with-sortyard
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    seccompProfile:
      type: RuntimeDefault
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  initContainers:
    # Such a container is ready before the application starts, and stops after it. It needs Kubernetes 1.29.
    - name: sortyard
      restartPolicy: Always
      image: registry.invalid/sortyard:0.1.0
      env:
        - {name: SORTYARD_HOST, value: 127.0.0.1}
        - {name: SORTYARD_DEVICE, value: cuda}
        - {name: SORTYARD_SOCKET, value: /run/sortyard/api.sock}
      resources:
        limits:
          memory: 32Gi
          nvidia.com/gpu: 1
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      # The kubelet cannot reach the pod's loopback, so the probes run the image's own health check.
      startupProbe:
        exec: &ready {command: [/opt/sortyard/bin/python, -I, -S, /opt/sortyard/healthcheck.py]}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 150
      livenessProbe:
        exec: *ready
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 18
      volumeMounts:
        - {name: socket, mountPath: /run/sortyard}
        - {name: state, mountPath: /var/lib/sortyard}
        - {name: cache, mountPath: /var/cache/sortyard}
  containers:
    - name: application
      image: registry.invalid/application:1
      env:
        - {name: SORTYARD_URL, value: "unix:///run/sortyard/api.sock"}
      resources:
        limits:
          # Shared memory is made by the application, so it counts here, as well as in the server's host budget.
          memory: 32Gi
      volumeMounts:
        - {name: socket, mountPath: /run/sortyard}
  volumes:
    - {name: socket, emptyDir: {medium: Memory}}
    - {name: state, emptyDir: {}}
    - {name: cache, emptyDir: {}}
