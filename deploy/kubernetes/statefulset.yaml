apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sortyard
spec:
  replicas: 1
  serviceName: sortyard-replicas
  # Replicas share nothing, so one with a bad card must not keep the next from starting.
  podManagementPolicy: Parallel
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: sortyard
          image: sortyard
          envFrom:
            - configMapRef:
                name: sortyard-settings
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              # The host budget follows this limit.
              memory: 32Gi
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Five minutes, because the first start on a card compiles the kernels.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Slow to fail: a worker is usually replaced sooner, and callers then keep their affinity.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 4
          lifecycle:
            # An idle server exits at once, before every node has stopped sending to it.
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - {name: state, mountPath: /var/lib/sortyard}
            - {name: cache, mountPath: /var/cache/sortyard}
            - {name: keys, mountPath: /etc/sortyard, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: sortyard-keys
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 200Gi
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
