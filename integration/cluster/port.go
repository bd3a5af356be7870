package cluster

import (
	"fmt"
	"math/rand/v2"
	"net"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// Ports below the kernel's ephemeral range are never taken by an outgoing connection while a node is down.
const firstPort, portCount = 12000, 20000

// FreeAddr reserves a loopback TCP address until the test ends. The reservation is the UDP port of the
// same number, which other test processes see as taken and the kernel releases if this one dies.
func FreeAddr(t T) string {
	t.Helper()
	for range 1000 {
		addr := fmt.Sprintf("127.0.0.1:%d", firstPort+rand.IntN(portCount))
		reservation, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = reservation.Close() })
		if probe, err := net.Listen("tcp", addr); err == nil {
			must.Succeed(t, probe.Close())
			return addr
		}
	}
	t.Fatalf("no free port from %d to %d", firstPort, firstPort+portCount)
	return ""
}
