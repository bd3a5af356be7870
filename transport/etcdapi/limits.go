package etcdapi

// Limits on requests. docs/compatibility.md lists them for users.
const (
	maxWriteBytes   = 3 << 19 // 1.5 MiB, as in etcd
	maxMessageBytes = 2 << 20 // any gRPC request
	maxJSONBytes    = 3 << 20 // a message of maxMessageBytes in base64
	maxHeaderBytes  = 64 << 10
	maxTxnOps       = 128
	maxTxnDepth     = 32

	// Kubernetes and clientv3 put all of a process's watches on one connection.
	maxWatchesPerConnection = 100_000
	maxStreamsPerConnection = 100_000
)
