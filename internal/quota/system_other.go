//go:build !linux && !darwin

package quota

import (
	"math"
	"net"
)

// OpenFiles returns how many files and sockets the process may have open.
func OpenFiles() int { return math.MaxInt32 }

func limitUnsent(net.Conn) {}
