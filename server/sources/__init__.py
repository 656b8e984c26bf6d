"""What the server reads on its own account, beside the reports of our clients."""
