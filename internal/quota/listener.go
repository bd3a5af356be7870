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
// one evicts an idle one, or one from a host with over twice as many connections
// as its own host. If there is none, the new one is closed at once.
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

// Conn is a connection that counts against a Listener's limit.
type Conn struct {
	net.Conn
	listener *Listener
	host     string
	opened   time.Time
	busy     atomic.Bool
	// used is how long after opened the connection was last busy, or zero if it never was.
	used atomic.Int64
}

// SetBusy says whether the connection has calls open.
func (c *Conn) SetBusy(busy bool) {
	c.busy.Store(busy)
	if !busy {
		c.used.Store(int64(time.Since(c.opened)) + 1)
	}
}

// Close also frees the connection's slot.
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

// Accept implements net.Listener. It is not safe for concurrent use.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		raw, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		limitUnsent(raw)
		c := &Conn{Conn: raw, listener: l, opened: time.Now()}
		c.host, _, _ = net.SplitHostPort(raw.RemoteAddr().String())
		victim := l.add(c)
		if victim != nil {
			l.log.Warn("closed a connection because too many are open; if they are all needed, give the node more memory or a higher ulimit -n",
				"port", l.Addr().String(), "limit", l.limit, "remote", victim.RemoteAddr().String())
			_ = victim.Close() // It may have been closed meanwhile.
		}
		if victim != c {
			return c, nil
		}
	}
}

// add registers a new connection. If the listener is full it returns a connection to close, which may be the new one.
func (l *Listener) add(added *Conn) (victim *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) >= l.limit {
		victim = added
		for c := range l.open {
			evictable := !c.busy.Load() || l.perHost[c.host] > 2*(l.perHost[added.host]+1)
			if evictable && (victim == added || l.compare(c, victim, added.opened) < 0) {
				victim = c
			}
		}
	}
	l.open[added] = struct{}{}
	l.perHost[added.host]++
	return victim
}

// compare orders connections for eviction, the best victim first.
func (l *Listener) compare(a, b *Conn, now time.Time) int {
	return cmp.Or(
		cmp.Compare(l.perHost[b.host], l.perHost[a.host]),
		cmp.Compare(a.priority(now), b.priority(now)),
		a.lastUse().Compare(b.lastUse()),
	)
}

func (c *Conn) priority(now time.Time) int {
	switch {
	case c.busy.Load():
		return 2
	case c.used.Load() > 0 || now.Sub(c.opened) < firstCallGrace:
		return 1
	}
	return 0
}

func (c *Conn) lastUse() time.Time { return c.opened.Add(time.Duration(c.used.Load())) }
