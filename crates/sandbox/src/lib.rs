//! A local Kubernetes in namespaces of its own, and its images.
