# A language model in front of an image model. It rewrites each prompt, unless the request's mode is direct.
#   baton serve --config deploy/rewriting.yaml
version: 1
models:
  painter:
    model: Qwen/Qwen-Image
    pipeline:
      name: rewritten
      stages:
        - id: writer
          kind: ar
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          system: Describe a picture of what the user names, in one vivid sentence.
          max_tokens: 96
        - {id: encoder, kind: encoder, inputs: [writer], bridge: text2prompt}
        - {id: dit, kind: dit, inputs: [encoder], bridge: hidden2diffusion, final_output: image}
    stages:
      dit: {replicas: 2}
