package raftstore

// Resume lets a suspended replica serve and apply again.
func (r *Replica) Resume() {
	r.stored.Resume()
	r.changed.Raise()
	r.store.announce(r.RangeID())
	r.Wake()
}
