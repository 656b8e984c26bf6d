"""What the server offers over HTTP: JSON-RPC, health, Prometheus, pyglidein and TPV."""
