# HunyuanImage-3 on one node with eight GPUs of 80 GB. The sizes are calculated; see docs/sizing.md.
# It needs the CUDA image, and a claim named baton-model that has the checkpoint at its root.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: baton
resources: [../base]
images:
  - {name: baton, newName: baton, newTag: cuda} # name your image here, and not in the base
configMapGenerator:
  - name: baton
    behavior: merge
    literals: [BATON_MODEL=/models/hunyuan-image-3, BATON_DTYPE=bfloat16]
replicas:
  - {name: baton-ar, count: 1}
  - {name: baton-dit, count: 1}
patches:
  - {path: model.yaml, target: {kind: Deployment}}
  - {path: worker.yaml, target: {kind: Deployment, name: "baton-(ar|dit)"}}
  - {path: stages.yaml}
  - target: {kind: HorizontalPodAutoscaler, name: "baton-(ar|dit)"} # there is no GPU to grow into
    patch: "{$patch: delete, apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: any}}"
