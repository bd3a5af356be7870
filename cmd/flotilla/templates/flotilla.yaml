# Settings of one Flotilla node. Relative paths start at this file's folder.

# An empty node that takes a dead member's name replaces it.
name: "{{.Name}}"
data_dir: {{.DataDir}}
# Name the rack or availability zone to have each range's copies spread out.
# zone: a

client:
  listen: "{{.Listen .ClientPort}}"
  advertise: "{{.Address .ClientPort}}"
  # Certificates are reread when they change.
  tls:
    cert: node.crt
    key: node.key
    # Without this line clients need no certificate, and only loopback callers
    # are served until auth is enabled.
    ca: ca.crt

peer:
  listen: "{{.Listen .PeerPort}}"
  advertise: "{{.Address .PeerPort}}"
  tls:
    cert: node.crt
    key: node.key
    ca: ca.crt

cluster:
  # An empty node joins the cluster that any of these belongs to. A new cluster
  # forms once all of them run with this same list.
  seeds:
{{- range .Seeds}}
    - "{{.}}"
{{- end}}

# Keep this section the same on every node.
history:
  # Old revisions are kept until a client compacts them, unless this is set.
  # retention: 24h

metrics:
  # Health and metrics over plain HTTP, for probes that have no certificate.
  # listen: "{{.Listen 2381}}"
