"""The same calls on `grpc.aio`: several times the relay's cost, on gRPC's own HTTP/2."""
