apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-ar, namespace: baton}
spec:
  template:
    spec:
      containers:
        - name: baton
          env: [{name: BATON_CACHE_SIZE, value: 32GiB}]
          resources: {requests: {memory: 64Gi}}
