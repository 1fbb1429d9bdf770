# A patch that makes the server a client of the scheduler.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sortyard
spec:
  template:
    spec:
      containers:
        - name: sortyard
          env:
            - {name: SORTYARD_CLUSTER, value: "tls://sortyard-scheduler:8786"}
            - {name: SORTYARD_DATA_ROOT, value: /srv/sortyard}
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /etc/sortyard-tls/ca.crt}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /etc/sortyard-tls/client.crt}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY, value: /etc/sortyard-tls/client.key}
          volumeMounts:
            - {name: data, mountPath: /srv/sortyard}
            - {name: tls, mountPath: /etc/sortyard-tls, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: sortyard-data
        - name: tls
          secret:
            secretName: sortyard-tls-client
            defaultMode: 0440
