"""The management API: `mesh.v1.Registry` and `mmesh.ModelMesh`, served by grpcio."""
