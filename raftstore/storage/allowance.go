package storage

import "math"

// unlimited leaves room to add and subtract.
const unlimited = math.MaxInt64 / 2

// Allowance returns how many more bytes of log or of pulled records the store
// has room for (K2). Every such write lowers it at once, so it is never out of
// date in the way that a measurement is. It has no limit until Allow is called.
func (s *Store) Allowance() int64 { return s.allowance.Load() }

// Allow adds to the Allowance, or with a negative number takes from it.
func (s *Store) Allow(bytes int64) { s.allowance.Add(bytes) }
