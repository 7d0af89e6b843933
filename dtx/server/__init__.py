"""Implements `dtx serve`, which answers TF Serving's REST and gRPC APIs.

A request passes from `rest.py` or `grpc_api.py` through `service.py` and `scheduler.py` to a
`servable.py`, which `versions.py` loads and replaces. Start at `serving.py`.

One event loop owns all of the server's state. Whatever blocks, such as a call of the model, runs in
a thread of its own.
"""
