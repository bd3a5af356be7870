// Package quota shares limited resources among client connections, so that a few of them cannot take everything (K4).
package quota

import "sync/atomic"

// Pool is a limited amount, such as bytes, that accounts share. An account must leave free eight times what it holds, or a quarter of the
// pool if that is less. So one account may take three quarters, and the last quarter goes in small parts to accounts that hold little.
type Pool struct {
	Size int64
	used atomic.Int64
}

// Account is what one connection holds of one pool. A nil Account stands for the
// node's own work, which may use the whole pool, and may take any amount from an empty one.
type Account struct{ held atomic.Int64 }

// Held returns the account's amount.
func (a *Account) Held() int64 { return a.held.Load() }

// Used returns what all accounts hold.
func (p *Pool) Used() int64 { return p.used.Load() }

// Most returns the most that one account can hold.
func (p *Pool) Most() int64 { return p.Size - p.Size/4 }

// Excess returns what others must give back before a can take n. Zero or less means that it can now.
func (p *Pool) Excess(a *Account, n int64) int64 { return p.excess(a.Held()+n, p.Used()+n) }

func (p *Pool) excess(held, used int64) int64 { return used + min(8*held, p.Size/4) - p.Size }

// Take takes n if a's share has room for it.
func (p *Pool) Take(a *Account, n int64) bool {
	var fits bool
	if used := p.used.Add(n); a == nil {
		fits = used <= p.Size || used == n
	} else {
		fits = p.excess(a.held.Add(n), used) <= 0
	}
	if !fits {
		p.Give(a, n)
	}
	return fits
}

// Force adds n to the account even past the limit. It is for an amount that is in use already.
func (p *Pool) Force(a *Account, n int64) {
	p.used.Add(n)
	if a != nil {
		a.held.Add(n)
	}
}

// Give returns n from the account to the pool.
func (p *Pool) Give(a *Account, n int64) { p.Force(a, -n) }
