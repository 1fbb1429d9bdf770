# Input and output, which the server and every worker read and write.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sortyard-data
spec:
  # Few default classes offer this mode. Add the storageClassName of a shared file system.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
