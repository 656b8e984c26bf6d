// statsd settings for Glideway. docs/integrations/graphite.md explains them.
{
  // Glideway uses TCP, which loses nothing in a burst. UDP is for other senders.
  servers: [
    { server: "./servers/tcp", address: "127.0.0.1", port: 8125 },
    { server: "./servers/udp", address: "127.0.0.1", port: 8125 },
  ],
  mgmt_address: "127.0.0.1",
  mgmt_port: 8126,

  backends: ["./backends/graphite"],
  graphiteHost: "127.0.0.1",
  graphitePort: 2003,

  // Half a storage step, so that a report lands within one step of its own time.
  flushInterval: 5000,
  // Else the last values of a silent site repeat for ever.
  deleteGauges: true,
}
