//! Serves from pinned host memory what the GPU cannot.
