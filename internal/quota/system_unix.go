//go:build linux || darwin

package quota

import (
	"math"
	"net"

	"golang.org/x/sys/unix"
)

// maxUnsent is how many bytes may wait in the kernel for a client that does not read.
const maxUnsent = 256 << 10

// OpenFiles returns how many files and sockets the process may have open.
func OpenFiles() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}

// limitUnsent caps the unsent bytes in the socket's kernel buffer. Megabytes there would use the
// node's memory without being counted, and would hide a slow reader's progress.
func limitUnsent(conn net.Conn) {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		// The option is only an optimization, so errors are ignored.
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent) })
	}
}
