"""Takes the reports of Pulsar sites from their RabbitMQ queues."""
