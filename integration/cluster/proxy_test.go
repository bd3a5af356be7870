package cluster

import (
	"fmt"
	"net"
	"os"
	"testing"
)

func TestProxyFindsTheCallersSocket(t *testing.T) {
	listener, err := net.Listen("tcp", FreeAddr(t))
	must(t, err)
	defer func() { must(t, listener.Close()) }()
	caller, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	defer func() { must(t, caller.Close()) }()
	callee, err := listener.Accept()
	must(t, err)
	defer func() { must(t, callee.Close()) }()

	raw, err := caller.(*net.TCPConn).SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) {
		want, err := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
		if got := farSocket(callee); err != nil || got != want {
			t.Errorf("got %q, want %q (%v)", got, want, err)
		}
	}))
}
