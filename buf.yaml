version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
  ignore: [protos/baton/v1/stage.proto] # private: the services of a stack run one release
