package quota_test

import (
	"bytes"
	"log/slog"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

// K4
func TestGreedyAccountsLeaveRoomForSmallOnes(t *testing.T) {
	pool := &quota.Pool{Size: 400}
	grab := func() int64 {
		var a quota.Account
		for pool.Take(&a, 1) {
		}
		return a.Held()
	}
	if first := grab(); first != pool.Most() {
		t.Errorf("the first got %d, want %d", first, pool.Most())
	}
	for i := range 15 {
		if got := grab(); got < 2 || got > 11 {
			t.Errorf("latecomer %d got %d", i, got)
		}
	}
	if !pool.Take(nil, pool.Size-pool.Used()) || pool.Take(nil, 1) {
		t.Error("the cluster's own work must get just what is left")
	}
}

// arrivals is a listener whose connections the test makes up.
type arrivals struct {
	net.Listener
	queue []net.Conn
}

func (a *arrivals) Addr() net.Addr { return &net.TCPAddr{} }

func (a *arrivals) Accept() (conn net.Conn, _ error) {
	if len(a.queue) == 0 {
		return nil, net.ErrClosed
	}
	conn, a.queue = a.queue[0], a.queue[1:]
	return conn, nil
}

type socket struct {
	net.Conn
	host   byte
	closed bool
}

func (s *socket) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, s.host)} }
func (s *socket) Close() error         { s.closed = true; return nil }

// K4
func TestFullListenerClosesWhatIsMissedLeast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := &arrivals{}
		listener := quota.Limit(inner, 4, slog.New(slog.DiscardHandler))
		connect := func(host byte, busy ...bool) *socket {
			time.Sleep(time.Minute)
			s := &socket{host: host}
			inner.queue = append(inner.queue, s)
			if conn, err := listener.Accept(); err == nil {
				for _, busy := range busy {
					conn.(*quota.Conn).SetBusy(busy)
				}
			}
			return s
		}
		oldest, idle, silent := connect(1, true), connect(1, true, false), connect(1)
		connect(1, true)
		if connect(1, true); !silent.closed || idle.closed {
			t.Error("the connection that never made a call did not go first")
		}
		if connect(1, true); !idle.closed {
			t.Error("the idle connection did not go next")
		}
		if !connect(1).closed || oldest.closed {
			t.Error("a host's new connection replaced one of its busy ones")
		}
		if connect(2).closed || !oldest.closed {
			t.Error("one host's busy connections shut another host out")
		}
	})
}

// K4
func TestThrottledLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out bytes.Buffer
		log := quota.Throttle(slog.New(slog.NewTextHandler(&out, nil)))
		for range 1000 {
			log.Warn("bad connection")
		}
		time.Sleep(time.Minute)
		log.Warn("bad connection")
		if text := out.String(); strings.Count(text, "\n") != 11 || !strings.Contains(text, "lines_omitted=990") {
			t.Errorf("the log is:\n%s", text)
		}
	})
}
