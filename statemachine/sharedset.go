package statemachine

import (
	"iter"

	"github.com/google/btree"
)

// sharedSet is an ordered set that successive states share. A state holds a
// frozen one, whose first change copies it lazily. The zero value is empty.
type sharedSet[T interface{ Less(T) bool }] struct {
	tree  *btree.BTreeG[T]
	owned bool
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

func (s *sharedSet[T]) freeze() { s.owned = false }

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
