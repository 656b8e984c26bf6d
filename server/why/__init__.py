"""Says why a job of the pool waits, and which sites can serve each class of the demand."""
