apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
labels:
  - {pairs: {app.kubernetes.io/name: baton}, includeSelectors: true}
resources: [gateway.yaml, ar.yaml, dit.yaml, network-policy.yaml]
patches:
  - {path: pod.yaml, target: {kind: Deployment}}
images:
  - {name: baton, newName: baton, newTag: latest} # the image that you built and pushed
configMapGenerator:
  - name: baton
    literals: # every pod's environment; add BATON_MODEL and BATON_REVISION here
      - BATON_DRAIN_SECONDS=120
      - BATON_DTYPE=float32 # bfloat16 on GPUs. `auto` would differ between kinds of node
