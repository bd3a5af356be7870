package quota

import (
	"cmp"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// firstCallGrace is how long a new connection has to make a call before it counts as unused.
const firstCallGrace = time.Second

// Listener keeps a limited number of connections open. When it is full, a new
// one takes the place of an idle one, or of one from a host that has far more
// than its own. Failing that, it is closed at once.
type Listener struct {
	net.Listener
	limit int
	log   *slog.Logger

	mu      sync.Mutex
	open    map[*Conn]struct{}
	perHost map[string]int
}

// Limit returns a listener whose connections are each a *Conn.
func Limit(inner net.Listener, limit int, log *slog.Logger) *Listener {
	return &Listener{Listener: inner, limit: limit, log: log, open: map[*Conn]struct{}{}, perHost: map[string]int{}}
}

// Conn is a connection with a place in a Listener.
type Conn struct {
	net.Conn
	listener *Listener
	host     string
	opened   time.Time
	busy     atomic.Bool
	// used is how long after its opening it was last busy, or zero.
	used atomic.Int64
}

// SetBusy says whether the connection has calls open.
func (c *Conn) SetBusy(busy bool) {
	c.busy.Store(busy)
	if !busy {
		c.used.Store(int64(time.Since(c.opened)) + 1)
	}
}

// Close also gives up the connection's place.
func (c *Conn) Close() error {
	l := c.listener
	l.mu.Lock()
	if _, open := l.open[c]; open {
		delete(l.open, c)
		if l.perHost[c.host]--; l.perHost[c.host] == 0 {
			delete(l.perHost, c.host)
		}
	}
	l.mu.Unlock()
	return c.Conn.Close()
}

// Accept implements net.Listener. It is for one goroutine.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		raw, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		limitUnsent(raw)
		c := &Conn{Conn: raw, listener: l, opened: time.Now()}
		c.host, _, _ = net.SplitHostPort(raw.RemoteAddr().String())
		loser := l.add(c)
		if loser != nil {
			l.log.Warn("closed a connection because too many are open; if they are all needed, give the node more memory or a higher ulimit -n",
				"port", l.Addr().String(), "limit", l.limit, "remote", loser.RemoteAddr().String())
			_ = loser.Close() // It may have been closed meanwhile.
		}
		if loser != c {
			return c, nil
		}
	}
}

// add returns the connection that must go, if any. That may be the new one.
func (l *Listener) add(newcomer *Conn) (loser *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) >= l.limit {
		loser = newcomer
		for c := range l.open {
			mayGo := !c.busy.Load() || l.perHost[c.host] > 2*(l.perHost[newcomer.host]+1)
			if mayGo && (loser == newcomer || l.compare(c, loser, newcomer.opened) < 0) {
				loser = c
			}
		}
	}
	l.open[newcomer] = struct{}{}
	l.perHost[newcomer.host]++
	return loser
}

// compare puts first the connection that will be missed least.
func (l *Listener) compare(a, b *Conn, now time.Time) int {
	return cmp.Or(
		cmp.Compare(l.perHost[b.host], l.perHost[a.host]),
		cmp.Compare(a.worth(now), b.worth(now)),
		a.lastUse().Compare(b.lastUse()),
	)
}

func (c *Conn) worth(now time.Time) int {
	switch {
	case c.busy.Load():
		return 2
	case c.used.Load() > 0 || now.Sub(c.opened) < firstCallGrace:
		return 1
	}
	return 0
}

func (c *Conn) lastUse() time.Time { return c.opened.Add(time.Duration(c.used.Load())) }
