# A pod is one worker of four ranks.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  progressDeadlineSeconds: 3600 # loading 150 GiB, then compiling
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # a new pod needs the old one's GPUs
  template:
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}] # NCCL needs more than a container's 64 MiB
      containers:
        - name: baton
          env:
            - {name: BATON_DEVICE, value: cuda}
            - {name: BATON_TENSOR_PARALLEL, value: "4"}
            - {name: BATON_COMPILE, value: "true"}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {nvidia.com/gpu: 4}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
