package statemachine

import (
	"iter"

	"github.com/google/btree"
)

// sharedSet is a copy-on-write ordered set, so that successive states can share most of it.
type sharedSet[T any] struct {
	tree  *btree.BTreeG[T]
	owned bool // The tree is not shared, and may be changed in place.
}

func newSharedSet[T any](less func(a, b T) bool) sharedSet[T] {
	return sharedSet[T]{tree: btree.NewG(8, less), owned: true}
}

// fork returns a copy that can be changed without affecting s. s must not be changed afterwards.
func (s sharedSet[T]) fork() sharedSet[T] { return sharedSet[T]{tree: s.tree} }

func (s *sharedSet[T]) own() *btree.BTreeG[T] {
	if !s.owned {
		s.tree, s.owned = s.tree.Clone(), true
	}
	return s.tree
}

// put returns the element that v replaced, if any.
func (s *sharedSet[T]) put(v T) (T, bool)    { return s.own().ReplaceOrInsert(v) }
func (s *sharedSet[T]) remove(v T) (T, bool) { return s.own().Delete(v) }
func (s sharedSet[T]) get(v T) (T, bool)     { return s.tree.Get(v) }
func (s sharedSet[T]) len() int              { return s.tree.Len() }

// from yields the elements at or above first, in order.
func (s sharedSet[T]) from(first T) iter.Seq[T] {
	return func(yield func(T) bool) { s.tree.AscendGreaterOrEqual(first, yield) }
}
