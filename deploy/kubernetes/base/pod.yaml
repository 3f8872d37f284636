# What all three Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      enableServiceLinks: false # a Service named `baton` would set BATON_PORT
      terminationGracePeriodSeconds: 130 # longer than BATON_DRAIN_SECONDS
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
      containers:
        - name: baton
          image: baton
          envFrom: [{configMapRef: {name: baton}}]
          env:
            - {name: BATON_CLUSTER_TOKEN, valueFrom: {secretKeyRef: {name: baton, key: cluster-token}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: baton, key: hf-token, optional: true}}}
          ports: [{name: metrics, containerPort: 9464}]
          # A worker is live, and not ready, for as long as its model takes to load.
          startupProbe: {grpc: {port: 8086, service: liveness}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {grpc: {port: 8086, service: liveness}, periodSeconds: 10, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 8086}, periodSeconds: 2, timeoutSeconds: 5}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /home/baton/.cache} # also for the code that Triton and Inductor build
            - {name: tmp, mountPath: /tmp}
