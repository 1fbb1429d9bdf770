apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: sortyard
  labels:
    # The operator copies this to its pods. With the server's name, the server's Services and policy would select them.
    app.kubernetes.io/name: sortyard-dask
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: scheduler
          image: sortyard
          command: [/opt/sortyard/bin/dask]
          args: [scheduler, --protocol=tls, --port=8786, --no-dashboard, "--dashboard-address=:8787"]
          env:
            # The operator removes no worker until the HTTP port has answered. A 404 will do.
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: "[]"}
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /etc/sortyard-tls/ca.crt}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /etc/sortyard-tls/scheduler.crt}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY, value: /etc/sortyard-tls/scheduler.key}
          resources:
            requests:
              cpu: "1"
              memory: 4Gi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # Dask makes a scratch folder at start.
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/sortyard-tls, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: tls
          secret:
            secretName: sortyard-tls-scheduler
            defaultMode: 0440
    # The operator calls it sortyard-scheduler, and finds the ports by these names.
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: sortyard
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, protocol: TCP}
        - {name: http-dashboard, port: 8787, protocol: TCP}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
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
        - name: worker
          image: sortyard
          # The operator sets DASK_WORKER_NAME to the name of the worker's own Deployment.
          args: [worker, "$(DASK_SCHEDULER_ADDRESS)", --name, "$(DASK_WORKER_NAME)"]
          env:
            # Left out, the operator would set it to a tcp:// address.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://sortyard-scheduler:8786"}
            - {name: SORTYARD_DEVICE, value: cuda}
            - {name: SORTYARD_DATA_ROOT, value: /srv/sortyard}
            # Below the state volume's size, past which the pod is evicted.
            - {name: SORTYARD_DISK_LIMIT, value: 180GiB}
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /etc/sortyard-tls/ca.crt}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /etc/sortyard-tls/worker.crt}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY, value: /etc/sortyard-tls/worker.key}
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
              ephemeral-storage: 200Gi
            limits:
              # The host budget follows this limit.
              memory: 32Gi
              # Unlike a pod, a DaskCluster takes quantities only as strings.
              nvidia.com/gpu: "1"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /srv/sortyard}
            - {name: state, mountPath: /var/lib/sortyard}
            - {name: cache, mountPath: /var/cache/sortyard}
            - {name: tls, mountPath: /etc/sortyard-tls, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: sortyard-data
        - name: state
          emptyDir:
            sizeLimit: 200Gi
        - name: cache
          emptyDir: {}
        - name: tls
          secret:
            secretName: sortyard-tls-worker
            defaultMode: 0440
