package statemachine

import (
	"iter"

	"github.com/google/btree"
)

// sharedSet is a copy-on-write ordered set, so that successive states can share
// most of it. The zero value is empty.
type sharedSet[T interface{ Less(T) bool }] struct {
	tree  *btree.BTreeG[T]
	owned bool // The tree is not shared, and may be changed in place.
}

func (s *sharedSet[T]) own() *btree.BTreeG[T] {
	switch {
	case s.owned:
	case s.tree == nil:
		s.tree = btree.NewG(8, func(a, b T) bool { return a.Less(b) })
	default:
		s.tree = s.tree.Clone()
	}
	s.owned = true
	return s.tree
}

// fork returns a copy that can be changed without affecting s. s must not be changed afterwards.
func (s sharedSet[T]) fork() sharedSet[T] { return sharedSet[T]{tree: s.tree} }

// put returns the element that v replaced, if any.
func (s *sharedSet[T]) put(v T) (T, bool) { return s.own().ReplaceOrInsert(v) }

func (s *sharedSet[T]) remove(v T) (T, bool) { return s.own().Delete(v) }

func (s sharedSet[T]) get(v T) (found T, ok bool) {
	if s.tree == nil {
		return found, false
	}
	return s.tree.Get(v)
}

func (s sharedSet[T]) len() int {
	if s.tree == nil {
		return 0
	}
	return s.tree.Len()
}

// from yields the elements at or above first, in order.
func (s sharedSet[T]) from(first T) iter.Seq[T] {
	return func(yield func(T) bool) {
		if s.tree != nil {
			s.tree.AscendGreaterOrEqual(first, yield)
		}
	}
}
