package antientropy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/storage"
)

const (
	// pinTTL is how long a pin outlives its last use (A1).
	pinTTL  = 30 * time.Second
	maxPins = 64
)

var errNoPin = errors.New("the pull has ended or expired")

// pins holds the views that peers are pulling.
type pins struct {
	mu   sync.Mutex
	held map[uint64]*pin
}

type pin struct {
	view    *storage.View
	release func()
	expires time.Time
}

func newPin(view *storage.View) *pin {
	return &pin{view: view, release: view.Pin(pinTTL), expires: time.Now().Add(pinTTL)}
}

func (p *pins) add(view *storage.View) (uint64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.held) == maxPins {
		return 0, fmt.Errorf("%d pulls are under way already", maxPins)
	}
	if p.held == nil {
		p.held = map[uint64]*pin{}
	}
	id := rand.Uint64() // Random, since a counter would give out the same IDs after a restart.
	p.held[id] = newPin(view)
	return id, nil
}

// use renews a pin and returns its view.
func (p *pins) use(id uint64) (*storage.View, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.held[id]
	if old == nil || time.Now().After(old.expires) {
		return nil, errNoPin
	}
	p.held[id] = newPin(old.view)
	old.release()
	return old.view, nil
}

func (p *pins) drop(id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if held := p.held[id]; held != nil {
		held.release()
		delete(p.held, id)
	}
}

func (p *pins) expire() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, held := range p.held {
		if time.Now().After(held.expires) {
			held.release()
			delete(p.held, id)
		}
	}
}
