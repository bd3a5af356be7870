package mst

import (
	"runtime"
	"slices"
)

const (
	// prefetchGroup is about how many paths stay in the processor's first cache.
	prefetchGroup = 64
	cacheLine     = 64
)

// Prefetch loads into the CPU cache the nodes that edits of keys will read, if they are in memory. One edit of a large tree waits for a
// dozen cache misses in turn. Here the keys descend together, a level at a time, so that their misses overlap.
// Prefetch returns the keys whose way leads to a page that is not in memory.
func (e *Editor) Prefetch(keys []string) (uncached []string) {
	if e.root == nil || len(keys) < 2 {
		return nil
	}
	if e.log.on {
		e.log.data = slices.Grow(e.log.data, len(keys)*(len(keys[0])+32))
	}
	var loaded uint64
	for group := range slices.Chunk(keys, prefetchGroup) {
		var nodes [prefetchGroup]*node
		var bodies [prefetchGroup]*body
		var known [prefetchGroup]uint32
		for k := range group {
			nodes[k] = e.root
		}
		for level := int(e.root.level); level >= 0; level-- {
			loaded += touch(nodes[:len(group)], bodies[:len(group)])
			for k, b := range bodies[:len(group)] {
				if nodes[k] != nil && b == nil {
					uncached = append(uncached, group[k])
				}
				if nodes[k] = nil; b != nil && level > 0 {
					var i int
					i, _, known[k] = b.step(group[k], known[k])
					nodes[k] = b.children[max(i, 0)].node
				}
			}
		}
	}
	runtime.KeepAlive(loaded)
	return uncached
}

// touch finds the nodes' bodies, and loads a word from each cache line of both. No load in a loop depends on another, so the processor
// overlaps them.
func touch(nodes []*node, bodies []*body) (sum uint64) {
	for k, n := range nodes {
		if bodies[k] = nil; n != nil {
			bodies[k], sum = n.body.Load(), sum+uint64(n.totals.Leased+n.totals.MaxRev)
		}
	}
	for k, b := range bodies {
		if b != nil {
			if sum += b.tail; nodes[k].first != "" {
				sum += uint64(nodes[k].first[0])
			}
		}
	}
	for _, b := range bodies {
		if b == nil {
			continue
		}
		for i := len(b.children) - 1; i >= 0; i -= cacheLine / 16 {
			sum += b.children[i].head
		}
		for i := len(b.items) - 1; i >= 0; i -= cacheLine {
			sum += uint64(b.items[i])
		}
	}
	return sum
}
