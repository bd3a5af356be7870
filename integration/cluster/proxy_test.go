package cluster

import (
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestProxyFindsTheCallersSocket(t *testing.T) {
	listener, err := net.Listen("tcp", FreeAddr(t))
	must.Succeed(t, err)
	defer func() { must.Succeed(t, listener.Close()) }()
	caller, err := net.Dial("tcp", listener.Addr().String())
	must.Succeed(t, err)
	defer func() { must.Succeed(t, caller.Close()) }()
	callee, err := listener.Accept()
	must.Succeed(t, err)
	defer func() { must.Succeed(t, callee.Close()) }()

	raw, err := caller.(*net.TCPConn).SyscallConn()
	must.Succeed(t, err)
	must.Succeed(t, raw.Control(func(fd uintptr) {
		want, err := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
		if got := farSocket(callee); err != nil || got != want {
			t.Errorf("got %q, want %q (%v)", got, want, err)
		}
	}))
}
