"""The OpenAI API and the playground.

A request passes `RequestMiddleware`. Its route reads the body, builds the message that a gRPC client would have sent,
and hands it to the gateway's `Endpoints` through its `Exchange`. Keys, limits and failover all happen there.
"""
