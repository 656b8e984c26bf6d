"""The adapter for Kubernetes."""
