apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      volumes: [{name: model, persistentVolumeClaim: {claimName: baton-model, readOnly: true}}]
      containers:
        - name: baton
          volumeMounts: [{name: model, mountPath: /models/hunyuan-image-3, readOnly: true}]
