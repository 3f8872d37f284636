apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch} # so that the image's user can write there
      volumes: [{name: hub, persistentVolumeClaim: {claimName: baton-hub}}]
      containers:
        - name: baton
          volumeMounts: [{name: hub, mountPath: /home/baton/.cache/huggingface}]
