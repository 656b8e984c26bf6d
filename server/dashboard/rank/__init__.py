"""The form that asks where a job would go."""
