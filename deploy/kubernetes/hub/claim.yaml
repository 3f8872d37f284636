apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: baton-hub}
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class has no such volumes
  resources: {requests: {storage: 200Gi}}
