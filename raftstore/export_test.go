package raftstore

// SetBacklogBudget spares a test from filling the real budget.
func (s *Store) SetBacklogBudget(bytes uint64) {
	s.scheduler.post(func() { s.scheduler.budget.maxBacklog = bytes })
}
