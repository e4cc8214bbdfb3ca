"""The HTTP server. A request passes `gate`, then a protocol's route, which reaches the model through `service`."""
